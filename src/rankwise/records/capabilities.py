"""What a device and its backend were seen to do."""

from typing import Literal

import msgspec

Support = Literal["works", "unsupported", "wrong", "crashes", "hangs", "untested"]
"""`unsupported` is a refusal with an error. `wrong` is a wrong result with none."""


class Capability(msgspec.Struct, frozen=True):
    name: str
    support: Support
    detail: str = ""

    @property
    def is_unsafe(self) -> bool:
        """Code that uses it gets no error that it could handle."""
        return self.support in ("wrong", "crashes", "hangs")

    def __str__(self) -> str:
        return f"{self.support}: {self.detail}" if self.detail else self.support


class Capabilities(msgspec.Struct, frozen=True, kw_only=True):
    device: str
    backend: str
    ranks: int
    probed: tuple[Capability, ...]

    def __getitem__(self, name: str) -> Capability:
        return {capability.name: capability for capability in self.probed}[name]
