"""Keeps other people's text harmless and short."""

import re

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def as_plain_text(text: str) -> str:
    """Drop colours and spell out control characters, so that a terminal or an XML reader sees only text."""
    plain = _COLOUR.sub("", text.replace("\r\n", "\n"))
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], plain)


def cut_middle(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n... {len(text) - 2 * half:,} characters cut ...\n{text[-half:]}"


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
