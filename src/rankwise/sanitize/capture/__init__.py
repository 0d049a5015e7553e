"""Runs inside a rank: checks what one rank can know, and publishes the rest."""

from rankwise.sanitize.capture.sanitizer import Sanitizer, preload, unload

__all__ = ["Sanitizer", "preload", "unload"]
