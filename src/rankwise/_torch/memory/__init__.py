"""Allocators and host memory."""
