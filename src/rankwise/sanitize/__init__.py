"""The communication sanitizer: `capture` runs inside each rank, `matching` outside them and without torch."""
