"""Pairs the calls of all ranks and explains what does not fit. Knows neither torch nor the transport."""

from rankwise.sanitize.matching.matcher import Matcher

__all__ = ["Matcher"]
