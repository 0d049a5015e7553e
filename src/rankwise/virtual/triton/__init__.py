"""A program's Triton kernels, run in place by Triton's interpreter. See docs/compiled-code.md."""
