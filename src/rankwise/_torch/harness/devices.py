"""Shows the chosen device to torch's test harness, which by itself knows only cuda, xpu and hpu."""

import functools
import os
import sys
import unittest
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from rankwise._torch.harness.names import DEVICE_TYPES, DISTRIBUTED, DTENSOR, FSDP, INDUCTOR, UTILITIES, Patch
from rankwise._torch.patching import required

Test = Callable[..., object]

_FLAGS = {"cuda": "TEST_CUDA", "hpu": "TEST_HPU", "xpu": "TEST_XPU"}
_CYCLES_PER_MILLISECOND = 1e6


@dataclass(frozen=True)
class DeviceView:
    kind: str
    backend: str
    patch: Patch
    patch_optional: Patch
    """For a name that some supported version of torch lacks, or sets only on some machines."""

    def show_to(self, module: Any) -> None:
        """Call it when the module has been imported, before any other has taken names from it."""
        if module.__name__ == DEVICE_TYPES:
            self._show_to_device_types(module)
        elif self.kind == "cpu" and _kind_seen_by_harness() != "cpu":
            self._hide_accelerator(module)
        elif self.kind != _kind_seen_by_harness():
            adapters = {DISTRIBUTED: self._teach_common, FSDP: self._teach_fsdp, DTENSOR: self._teach_dtensor}
            adapters[module.__name__](module)
        elif module.__name__ == DTENSOR and self.kind == "cpu":
            self._hide_accelerator(module)  # It alone knows PrivateUse1.

    def show_virtual_features(self, module: Any) -> None:
        """The harness grants `_sleep`, fused attention and Inductor by a vendor's name, or by Triton."""
        if module.__name__ == INDUCTOR:
            self.patch(module, "HAS_GPU", True)  # The flags that name Triton stay as they are.
        elif self.kind in _FLAGS:
            return
        elif module.__name__ == UTILITIES:
            measure = required(module, "get_cycles_per_ms")  # It times CUDA's `_sleep`, or the CPU's.

            def get_cycles_per_ms(device: str = "cuda") -> object:
                return measure(device) if device == "cpu" else _CYCLES_PER_MILLISECOND

            self.patch(module, "get_cycles_per_ms", get_cycles_per_ms)
        else:
            for kernel in ("FLASH", "MEM_EFF"):
                self.patch(module, f"PLATFORM_SUPPORTS_{kernel}_ATTENTION", True)

    def _count(self) -> int:
        return 0 if self.kind == "cpu" else torch.accelerator.device_count()

    def _shortage(self, wanted: int) -> str | None:
        if self._count() >= wanted:
            return None
        if self.kind == "cpu":
            return "it needs an accelerator, and the device is cpu"
        return f"it needs {wanted} {self.kind} devices, and there are {self._count()}"

    def _needing(self, wanted: Callable[[Any], int]) -> Callable[[Test], Test]:
        """Judged in the rank, which may have more virtual devices than pytest has."""

        def decorate(test: Test) -> Test:
            @functools.wraps(test)
            def wrapper(*arguments: Any, **keywords: Any) -> object:
                if reason := self._shortage(wanted(arguments[0] if arguments else None)):
                    raise unittest.SkipTest(reason)
                return test(*arguments, **keywords)

            return wrapper

        return decorate

    def _replace_decorators(self, module: Any) -> None:
        def skip_if_lt_x_gpu(x: int, *, allow_cpu: bool = False) -> Callable[[Test], Test]:
            return self._needing(lambda _: 0 if allow_cpu and self.kind == "cpu" else x)

        def requires_world_size(n: int) -> Callable[[Test], Test]:
            def decorate(test: Any) -> Test:
                test._required_world_size = n
                reason = self._shortage(n)
                return unittest.skipIf(reason, reason or "")(test)  # type: ignore[no-any-return]

            return decorate

        def requires_accelerator_dist_backend(backends: Sequence[str] | None = None) -> object:
            is_met = self.kind != "cpu" and (backends is None or _admits(backends, self.backend))
            return unittest.skipUnless(is_met, f"it needs an accelerator's backend, not {self.backend}")

        self.patch(module, "skip_if_lt_x_gpu", skip_if_lt_x_gpu)
        self.patch(module, "requires_accelerator_dist_backend", requires_accelerator_dist_backend)
        self.patch_optional(module, "requires_world_size", requires_world_size)
        # Torch asks only whether these were built, and leaves the rest to the count of devices.
        for name in {"nccl", "xccl"} - {self.backend}:
            reason = f"it needs {name}, and the backend is {self.backend}"
            self.patch_optional(module, f"requires_{name}", functools.partial(unittest.skip, reason))
        self.patch(module, "skip_if_no_gpu", self._needing(_world_size))
        self.patch(module, "at_least_x_gpu", lambda x: self._count() >= max(x, 1))
        self.patch(module, "HAS_ACCELERATOR", self.kind != "cpu")

    def _hide_accelerator(self, module: Any) -> None:
        for flag in (*_FLAGS.values(), "TEST_PRIVATEUSE1"):
            if hasattr(module, flag):
                self.patch(module, flag, False)
        if module.__name__ == DISTRIBUTED:
            self._replace_decorators(module)
            self.patch(module.MultiProcContinuousTest, "device_type", classmethod(lambda _: "cpu"))
        elif module.__name__ == FSDP:
            self._teach_fsdp(module)
        else:
            for name, value in {"DEVICE_TYPE": "cpu", "PG_BACKEND": "gloo"}.items():
                self.patch(module, name, value)

    def _teach_common(self, module: Any) -> None:
        self._replace_decorators(module)
        self.patch(module, "ACCELERATOR_DIST_BACKENDS", [*module.ACCELERATOR_DIST_BACKENDS, self.backend])
        self.patch(module, "DDP_RANK_DEVICES", [*module.DDP_RANK_DEVICES, self.kind])
        base = module.DistributedTestBase
        known_backend, make_group = base.backend, base.create_pg

        def backend(case: object, device: str) -> object:
            return self.backend if self.kind in str(device) else known_backend(case, device)

        def create_pg(case: Any, device: str, *arguments: Any, **keywords: Any) -> object:
            group = make_group(case, device, *arguments, **keywords)
            if self.backend in case.backend(device):
                torch.set_default_device(torch.device(self.kind, case.rank))
                torch.accelerator.set_device_index(case.rank)
            return group

        self.patch(base, "backend", backend)
        self.patch(base, "create_pg", create_pg)

    def _teach_fsdp(self, module: Any) -> None:
        count = max(self._count(), 1)
        self.patch(module, "DEVICE_TYPE", self.kind)
        self.patch(module, "DISTRIBUTED_BACKEND", self.backend)
        self.patch(module, "DEVICE_COUNT", count)
        continuous = getattr(module, "FSDPTestContinuous", None)  # Optional: older versions lack it.
        if continuous is not None:
            self.patch(continuous, "world_size", count)
        if self.kind == "cpu":
            return
        for owner in (getattr(module, "FSDPTestMixin", None), required(module, "FSDPTest")):
            if owner is not None and "_run" in vars(owner):  # Which of them has one differs between versions.
                self.patch(owner, "_run", _selecting_device(vars(owner)["_run"].__func__))
        if continuous is not None:
            self.patch(continuous, "_init_pg", _selecting_device(required(continuous, "_init_pg").__func__))

    def _teach_dtensor(self, module: Any) -> None:
        """It finds the device by itself, but has a fixed list of backends."""
        make_group = module.DTensorTestBase.init_pg

        def init_pg(case: Any, eager_init: bool, backend: str | None = None) -> None:
            wanted = backend or case.backend
            if self.backend not in wanted:
                return make_group(case, eager_init, backend)  # type: ignore[no-any-return]
            if reason := self._shortage(case.world_size):
                raise unittest.SkipTest(reason)
            torch.accelerator.set_device_index(case.rank)
            return dist.init_process_group(
                wanted,
                f"file://{case.file_name}",
                world_size=case.world_size,
                rank=case.rank,
                device_id=torch.device(self.kind, case.rank) if eager_init else None,
            )

        self.patch(module.DTensorTestBase, "init_pg", init_pg)

    def _show_to_device_types(self, module: Any) -> None:
        if self.kind == "cpu":
            self.patch(module, "device_type_test_bases", [module.CPUTestBase])
            return
        known = (base for base in module.DeviceTypeTestBase.__subclasses__() if base.device_type == self.kind)
        base = next(known, module.PrivateUse1TestBase)
        # Left to itself the class finds these out on import, which starts the device and so rules out forks.
        self.patch_optional(base, "primary_device", f"{self.kind}:0")
        if base is not module.PrivateUse1TestBase:
            return
        self.patch(base, "device_type", self.kind)
        self.patch(base, "device_mod", torch.get_device_module(self.kind))
        narrow = module.filter_desired_device_types

        def filter_desired_device_types(bases: Any, except_for: Any = None, only_for: Any = None) -> object:
            if only_for and not isinstance(only_for, str) and self.kind not in (except_for or ()):
                accelerators = [kind for kind in only_for if kind not in ("cpu", "meta")]
                only_for = [*only_for, self.kind] if _admits(accelerators, self.kind) else only_for
            return narrow(bases, except_for, only_for)

        self.patch(module, "filter_desired_device_types", filter_desired_device_types)


def enter_rank() -> None:
    """A rank has a virtual device for each rank, which may be more than the harness counted on import."""
    dist.set_debug_level_from_env()
    for name in (FSDP, DTENSOR):
        module: Any = sys.modules.get(name)
        if module is not None and module.DEVICE_TYPE != "cpu":
            module.DEVICE_COUNT = torch.accelerator.device_count()
    # The fake backend touches no tensor, but is registered only for the devices that torch knows.
    served = dist.Backend.backend_capability.get("fake")
    device = torch.accelerator.current_accelerator()
    if served is not None and device is not None and device.type not in served:
        dist.Backend.backend_capability["fake"] = [*served, device.type]


def _selecting_device(entry: Test) -> object:
    @functools.wraps(entry)
    def wrapper(owner: Any, /, rank: int, *arguments: object, **keywords: object) -> object:
        torch.accelerator.set_device_index(rank % torch.accelerator.device_count())
        return entry(owner, rank, *arguments, **keywords)

    return classmethod(wrapper)


def _kind_seen_by_harness() -> str:
    return next((kind for kind, flag in _FLAGS.items() if getattr(sys.modules[UTILITIES], flag)), "cpu")


def _admits(names: Sequence[str], name: str) -> bool:
    """A list of several vendors is how these tests say "any accelerator"; a list of one means that one."""
    return name in names or len(set(names)) > 1


def _world_size(case: object) -> int:
    size: int | str = getattr(case, "world_size", 1)
    return int(os.environ.get("WORLD_SIZE", size))
