"""What `virtual-cuda` adds to the device, because programs expect it of CUDA alone."""
