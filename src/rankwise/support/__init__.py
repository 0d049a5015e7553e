"""Small tools that any layer may use. They know nothing of ranks, torch or pytest."""
