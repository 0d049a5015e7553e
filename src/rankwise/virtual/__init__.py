"""A virtual accelerator: the rules of a GPU on a machine that has none. See docs/virtual-device.md."""

__all__ = ["install"]


def install(
    devices: int = 2,
    memory: int | str = "16GiB",
    *,
    check: bool = True,
    as_cuda: bool = False,
    fuse: bool = True,
) -> None:
    """Make `virtual:0`, `virtual:1`... this process's accelerator, with the backend `vccl`.

    `memory` is the capacity of each device, and `check=False` switches the race checker off.
    With `as_cuda` the devices answer as "cuda" and the backend as "nccl".
    With `fuse=False`, `torch.compile` writes no C++ kernels, and so compiles sooner.
    The number of devices and their memory can be changed by calling this again before their first use.
    """
    from rankwise.devices.profile import CUDA, VIRTUAL
    from rankwise.virtual import installation

    installation.install(CUDA if as_cuda else VIRTUAL, devices, memory, check=check, fuse=fuse)
