"""Shows findings and runs to people."""
