"""The accelerators that code can be ported from, and the words that name one."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import libcst as cst

from rankwise.lint.syntax.tree import Node, string, walk

_VENDOR_WORD = re.compile(
    r"(?<![a-z])(?:cuda|nccl|xpu|xccl|mps|hpu|hccl|npu|mtia|mlu|musa|xla)(?![a-z])", re.IGNORECASE
)


class Vendor(NamedTuple):
    device: str
    backend: str

    @property
    def label(self) -> str:
        return self.device.upper()

    @property
    def module(self) -> str:
        return f"torch.{self.device}"

    @property
    def backend_constant(self) -> str:
        return f".Backend.{self.backend.upper()}"

    def is_named_in(self, word: str) -> bool:
        return not _vendor_words(word).isdisjoint(self)

    def has_rival_named_in(self, word: str) -> bool:
        return bool(_vendor_words(word).difference(self))

    def is_asked_in(self, node: Node) -> bool:
        return any(map(self.is_named_in, _words_of(node)))

    def has_rival_in(self, node: Node) -> bool:
        return any(map(self.has_rival_named_in, _words_of(node)))


def _words_of(node: Node) -> Iterator[str]:
    """The names and the strings in a piece of code, apart from its messages."""
    for each in walk(node):
        word = each.value if isinstance(each, cst.Name) else string(each)
        if word and " " not in word:
            yield word


def _vendor_words(text: str) -> set[str]:
    return {word.lower() for word in _VENDOR_WORD.findall(text)}


CUDA = Vendor("cuda", "nccl")
XPU = Vendor("xpu", "xccl")
