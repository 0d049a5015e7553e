"""`torch.compile` on the virtual device. See docs/compiled-code.md."""
