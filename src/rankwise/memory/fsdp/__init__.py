"""What FSDP2 training should need, worked out from a model's shapes."""
