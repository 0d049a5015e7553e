"""Finds and ports CUDA-only code."""
