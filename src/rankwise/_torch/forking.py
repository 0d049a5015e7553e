"""The parts of torch's state that a fork breaks, or wrongly shares."""

import contextlib
import importlib
import linecache
import sys
import traceback
import warnings

import torch

_SLOW_MODULES = (
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "torch.distributed.tensor.parallel",
    "torch.profiler._cupti_monitor",  # In 2.13, by the first `record_function`.
)
_CALLERS_OF_DTENSOR = (
    "torch._subclasses.fake_tensor",
    "torch.distributed.fsdp._fully_shard._fsdp_param",
    "torch.distributed.fsdp._fully_shard._fsdp_param_group",
    "torch.distributed.fsdp._fully_shard._fully_shard",
    "torch.distributed.tensor._dispatch",
    "torch.distributed.tensor._sharding_prop",
    "torch.optim.adam",
    "torch.optim.optimizer",
)
# torch draws 64 bits when it is given no seed; people choose smaller numbers.
_LARGEST_CHOSEN_SEED = 2**40


def import_slow_modules() -> None:
    """The modules that the first optimizer, DDP or FSDP call would otherwise import in every rank."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in _SLOW_MODULES:
            with contextlib.suppress(ImportError):
                importlib.import_module(name)


def read_sources_for_dtensor() -> None:
    """It takes a traceback for each new operator, and so reads the file of every frame. Each is optional."""
    traceback.extract_stack()
    for name in _CALLERS_OF_DTENSOR:
        if path := getattr(sys.modules.get(name), "__file__", None):
            linecache.getlines(path)


def clear_trace_rules() -> None:
    """`init_process_group` does this too, and a fork would copy a page for most things that it frees."""
    rules = sys.modules.get("torch._dynamo.trace_rules")
    getattr(rules, "clear_lru_cache", bool)()  # Optional: only speed depends on it.


def accelerator_has_started() -> bool:
    """Whether this process, or the one it was forked from, has a device context."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return False
    module = torch.get_device_module(accelerator)
    seems_started = any(getattr(module, name, bool)() for name in ("_is_in_bad_fork", "is_initialized"))
    # With a CUDA build and no GPU, merely asking for one marks every later fork as bad.
    return seems_started and module.device_count() > 0


def try_backward(device: str) -> None:
    """Raises if autograd set up its threads before the fork, or before the device was registered."""
    with torch.enable_grad():
        torch.ones(1, device=device, requires_grad=True).sum().backward()


def has_chosen_seed() -> bool:
    return torch.initial_seed() <= _LARGEST_CHOSEN_SEED


def reseed_unless_seeded() -> None:
    """Give this fork the random numbers of a new process: its own, unless the user's import chose a seed."""
    if not has_chosen_seed():
        torch.default_generator.seed()
    numpy_random = sys.modules.get("numpy.random")
    # `numpy.random.seed(n)` leaves no seed sequence. The public way to ask came only with numpy 1.25.
    if numpy_random is not None and numpy_random.mtrand._rand._bit_generator._seed_seq is not None:
        numpy_random.seed()


def minds_forks(kind: str) -> bool:
    return hasattr(torch.get_device_module(kind), "_is_in_bad_fork")
