"""What `virtual-xpu` adds to the device, because programs expect it of XPU alone."""
