"""Finds out what a device and its backend really do, by trying each thing on live ranks."""
