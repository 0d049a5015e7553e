"""`torch.virtual`, the device's counterpart of `torch.cuda`."""
