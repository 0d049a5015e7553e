"""What tensors are made of, and which of them an operator touches."""
