"""A vendor's names and rules, as data. No torch.

The virtual device, its backend and the sanitizer ask a profile what a device does, and never go by its name.
"""

import os
from dataclasses import dataclass, replace

_FLOATS = frozenset({"float64", "float32", "float16", "bfloat16"})
_FLOAT8 = frozenset({"float8_e4m3fn", "float8_e5m2"})
_FLOAT8_WITHOUT_NEGATIVE_ZERO = frozenset({"float8_e4m3fnuz", "float8_e5m2fnuz"})
_INTEGERS = frozenset({"int64", "int32", "int8", "uint8", "bool"})
_ARITHMETIC = frozenset({"sum", "avg", "product", "min", "max"})

CALLS = (
    *("all_gather", "all_reduce", "all_to_all", "barrier", "broadcast", "gather"),
    *("recv", "reduce", "reduce_scatter", "scatter", "send"),
)


@dataclass(frozen=True)
class Profile:
    """The defaults are NCCL's rules, which other vendors' backends copy."""

    kind: str
    """The device's type in torch."""
    backend: str
    dispatch_key: str = "PrivateUse1"
    """Where torch looks for the device's kernels."""
    visibility_variables: tuple[str, ...] = ()
    """The variables that keep a process to some of the devices. The first one that is set counts."""
    hiding_variables: tuple[tuple[str, str], ...] = ()
    """The names and values that leave a process with none of the devices."""
    sharing_variables: tuple[tuple[str, str], ...] = ()
    """The names and values with which the backend lets ranks share a device. `{rank}` is filled in."""
    uses_level_zero: bool = False
    """Whether Intel's driver pins memory in place, and numbers the devices for the visibility variable."""
    pins_in_place: bool = True
    """Whether the device's module can pin host memory that exists already."""
    missing_dtypes: frozenset[str] = frozenset()
    """Those that no kernel of the device computes in."""

    sent_dtypes: frozenset[str] = _FLOATS | _INTEGERS | _FLOAT8 | _FLOAT8_WITHOUT_NEGATIVE_ZERO
    """What any call of the backend takes. A complex dtype counts as that of its parts."""
    reduced_dtypes: frozenset[str] = _FLOATS | _INTEGERS | _FLOAT8
    reductions: frozenset[str] = _ARITHMETIC | {"premul_sum"}
    missing_calls: frozenset[str] = frozenset()
    """Of `CALLS`. Each name stands for all forms of that call."""
    has_tags: bool = False
    """Without tags, sends and receives are paired by their order alone."""
    queues_on_streams: bool = True
    """Whether a call is queued on a stream of the device. If not, the host itself communicates."""
    splits_groups: bool = True
    """Under `device_id=`, such a backend also makes its communicator early and uses it for every call."""
    traces_host_waits: bool = False
    """Whether torch's GPU trace reports each wait of the host before it begins."""
    has_watchdog: bool = True
    """Without one, a call that a peer never joins outlasts the group's time-out."""
    blocking_wait_variable: str = "TORCH_NCCL_BLOCKING_WAIT"
    checks_scatter_layouts: bool = True
    """Whether `reduce_scatter_tensor`, and `scatter` for its output, refuse a non-contiguous tensor."""
    premultiplies_in_place: bool = False
    """Whether `reduce_scatter_tensor` with `PREMUL_SUM` leaves the caller's input multiplied."""
    records_streams: bool = False
    """Whether `all_to_all_single`'s output and `scatter`'s inputs get `record_stream`."""

    @property
    def is_out_of_tree(self) -> bool:
        return self.dispatch_key == "PrivateUse1"


CPU = Profile(
    "cpu",
    "gloo",
    dispatch_key="CPU",
    sent_dtypes=_FLOATS | _INTEGERS,
    reduced_dtypes=_FLOATS | _INTEGERS,
    reductions=_ARITHMETIC | {"band", "bor", "bxor"},
    has_tags=True,
    queues_on_streams=False,
)
CUDA = Profile(
    "cuda",
    "nccl",
    dispatch_key="CUDA",
    traces_host_waits=True,
    visibility_variables=("CUDA_VISIBLE_DEVICES",),
    hiding_variables=(("CUDA_VISIBLE_DEVICES", "-1"),),
    # NCCL refuses two ranks on one GPU of one host, so each is told that it has a host of its own.
    sharing_variables=(("NCCL_HOSTID", "rank{rank}"), ("NCCL_NET", "Socket"), ("NCCL_SOCKET_IFNAME", "lo")),
)
ROCM = replace(
    CUDA,
    visibility_variables=("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    hiding_variables=(("HIP_VISIBLE_DEVICES", "-1"), ("CUDA_VISIBLE_DEVICES", "-1")),
)
"""torch calls AMD's devices `cuda` too, so only the build of torch tells which of the two applies."""
XPU = Profile(
    "xpu",
    "xccl",
    dispatch_key="XPU",
    visibility_variables=("ZE_AFFINITY_MASK",),
    hiding_variables=(("ONEAPI_DEVICE_SELECTOR", "!level_zero:*"),),
    uses_level_zero=True,
    reduced_dtypes=_FLOATS | _INTEGERS,
    pins_in_place=False,
    splits_groups=False,
    has_watchdog=False,
    blocking_wait_variable="TORCH_XCCL_BLOCKING_WAIT",
    checks_scatter_layouts=False,
    premultiplies_in_place=True,
    records_streams=True,
)
NPU = Profile("npu", "hccl", visibility_variables=("ASCEND_RT_VISIBLE_DEVICES",))
VIRTUAL = Profile("virtual", "vccl", traces_host_waits=True)

PROFILES = (CPU, CUDA, XPU, NPU, VIRTUAL, replace(CPU, backend="mpi"), replace(CPU, backend="ucc"))


def visible_gpus() -> str | None:
    return os.environ.get(CUDA.visibility_variables[0])


def virtual_name(profile: Profile) -> str:
    """What users call the virtual device when it follows this profile."""
    return "virtual" if profile == VIRTUAL else f"virtual-{profile.kind}"


VIRTUAL_DEVICES = {virtual_name(profile): profile for profile in (VIRTUAL, CUDA, XPU)}


def is_porting_target(name: str) -> bool:
    """Whether a device's name is `virtual-xpu` or a further vendor's, to which CUDA code is ported."""
    return name.startswith("virtual-") and name != virtual_name(CUDA)


_adopted: list[Profile] = []


def adopt(profile: Profile) -> None:
    """This process's virtual device follows these rules, which may be a user's own."""
    _adopted[:] = [profile]


def profile_of_kind(kind: str) -> Profile:
    """An unknown vendor gets the default rules, and no backend's name."""
    for profile in (*_adopted, *PROFILES):
        if profile.kind == kind:
            return profile
    return Profile(kind, backend="")


def profile_of_backend(backend: str) -> Profile:
    """An unknown backend gets the default rules, and no device's name."""
    for profile in (*_adopted, *PROFILES):
        if profile.backend == backend:
            return profile
    return Profile(kind="", backend=backend)
