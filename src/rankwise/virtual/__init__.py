"""The virtual accelerator."""
