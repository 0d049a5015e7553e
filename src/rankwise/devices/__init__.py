"""Which accelerator there is, its backend, and what it can do."""
