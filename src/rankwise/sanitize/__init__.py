"""The communication sanitizer."""
