"""A vendor's names and rules, as data. No torch.

The virtual device, its backend and the sanitizer ask a profile what a device does, and never go by its name.
"""

from dataclasses import dataclass, replace

_FLOATS = frozenset({"float64", "float32", "float16", "bfloat16"})
_FLOAT8 = frozenset({"float8_e4m3fn", "float8_e5m2"})
_FLOAT8_WITHOUT_NEGATIVE_ZERO = frozenset({"float8_e4m3fnuz", "float8_e5m2fnuz"})
_INTEGERS = frozenset({"int64", "int32", "int8", "uint8", "bool"})
_ARITHMETIC = frozenset({"sum", "avg", "product", "min", "max"})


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
    uses_level_zero: bool = False
    """Whether Intel's driver pins memory in place, and numbers the devices for the visibility variable."""

    sent_dtypes: frozenset[str] = _FLOATS | _INTEGERS | _FLOAT8 | _FLOAT8_WITHOUT_NEGATIVE_ZERO
    """What any call of the backend takes. A complex dtype counts as that of its parts."""
    reduced_dtypes: frozenset[str] = _FLOATS | _INTEGERS | _FLOAT8
    reductions: frozenset[str] = _ARITHMETIC | {"premul_sum"}
    has_tags: bool = False
    """Without tags, sends and receives are paired by their order alone."""
    queues_on_streams: bool = True
    """Whether a call is queued on a stream of the device. If not, the host itself communicates."""
    splits_groups: bool = True
    """Under `device_id=`, such a backend also makes its communicator early and uses it for every call."""
    traces_host_waits: bool = False
    """Whether torch's GPU trace reports each wait of the host before it begins."""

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
    splits_groups=False,
)
NPU = Profile("npu", "hccl", visibility_variables=("ASCEND_RT_VISIBLE_DEVICES",))
VIRTUAL = Profile("virtual", "vccl", traces_host_waits=True)

PROFILES = (CPU, CUDA, XPU, NPU, VIRTUAL, replace(CPU, backend="mpi"), replace(CPU, backend="ucc"))


def virtual_name(profile: Profile) -> str:
    """What users call the virtual device when it follows this profile."""
    return "virtual" if profile == VIRTUAL else f"virtual-{profile.kind}"


VIRTUAL_DEVICES = {virtual_name(profile): profile for profile in (VIRTUAL, CUDA)}


def profile_of_kind(kind: str) -> Profile:
    """An unknown vendor gets the default rules, and no backend's name."""
    for profile in PROFILES:
        if profile.kind == kind:
            return profile
    return Profile(kind, backend="")


def profile_of_backend(backend: str) -> Profile:
    """An unknown backend gets the default rules, and no device's name."""
    for profile in PROFILES:
        if profile.backend == backend:
            return profile
    return Profile(kind="", backend=backend)
