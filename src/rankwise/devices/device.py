"""The device that a job runs on. No torch."""

from dataclasses import dataclass

from rankwise.devices.profile import Profile, profile_of_kind


@dataclass(frozen=True)
class Device:
    name: str
    """As the user writes it: `cpu`, `virtual`, `cuda`..."""
    kind: str
    """As torch knows it."""
    backend: str
    count: int
    """For a device that is not real, the number to offer unless a test needs more."""
    is_real: bool = False
    memory: str | int = 0
    """The capacity of each virtual device."""
    fuses: bool = True
    """Whether `torch.compile` writes C++ kernels for a virtual device."""
    rules: Profile | None = None
    """For a virtual device whose profile comes from the user's settings."""
    is_shared: bool = False
    """Whether all ranks use the first real device, each as if it were on a machine of its own."""

    @property
    def profile(self) -> Profile:
        return self.rules or profile_of_kind(self.kind)

    @property
    def is_virtual(self) -> bool:
        return self.kind != "cpu" and not self.is_real
