"""What may stay on the host, and how memory, random numbers, autocast and forks behave."""

import os

import torch

from rankwise.devices.conformance.place import Place, expect, require
from rankwise.doctor.rules.rule import Topic

TOPIC = Topic("One device")
rule = TOPIC.rule
_MIXED = "same device"
_OPERATOR_TABLE = "`device_check` in `native_functions.yaml`, and `gen_device_check` in `torchgen`"


@rule(
    "A host tensor cannot be mixed with device tensors.",
    "`compute_types` in `TensorIterator.cpp`",
    error=_MIXED,
)
def host_tensor(place: Place) -> None:
    place.values() + torch.ones(4)


@rule("Element-wise arithmetic takes one 0-dim host tensor.", "`allow_cpu_scalars_` in `TensorIterator.cpp`")
def host_scalar(place: Place) -> None:
    expect(place.values() * torch.tensor(2.0), place.values() * 2)


@rule(
    "An operator that torch does not mark `NoCheck`, such as `clamp`, `index_select`, `isin` or `bucketize`, "
    "refuses even a 0-dim host tensor.",
    _OPERATOR_TABLE,
    error=_MIXED,
)
def host_scalar_checked(place: Place) -> None:
    place.values().clamp(max=torch.tensor(2.0))


@rule(
    "So do some kernels that check for themselves, such as those of `addcdiv`, `lerp` and `mse_loss`.",
    "`addcdiv_cuda_kernel` in `PointwiseOpsKernel.cu`",
    error=_MIXED,
)
def host_scalar_in_kernel(place: Place) -> None:
    place.values().addcdiv(place.values(), torch.tensor(2.0))


@rule("Indices in square brackets may be on the host.", "`expandTensors` in `IndexingUtils.h`")
def host_indices(place: Place) -> None:
    expect(place.values()[torch.tensor([2, 3])], place.values()[2:])


@rule("NumPy cannot read a device tensor.", "`tensor_to_numpy` in `tensor_numpy.cpp`", error="can't convert")
def numpy_of_device_tensor(place: Place) -> None:
    place.values().numpy()


@rule(
    "Blocks of memory are multiples of 512 bytes.",
    "`round_size` in `CUDACachingAllocator.cpp`, and `kMinBlockSize` in `c10/core/AllocatorConfig.h`",
)
def block_size(place: Place) -> None:
    before = torch.accelerator.memory_allocated()
    tensor = torch.empty(513, dtype=torch.uint8, device=place.device)
    taken = torch.accelerator.memory_allocated() - before
    require(taken == 1024, f"{tensor.nbytes} bytes took {taken}")


@rule(
    "A device's generator has a seed and an offset as its whole state.",
    "`get_state` in `CUDAGeneratorImpl.cpp`",
)
def generator_state(place: Place) -> None:
    state = torch.get_device_module(place.device).get_rng_state()
    require(state.nbytes == 16, f"the state has {state.nbytes} bytes")


@rule(
    "A device draws nothing from the CPU's generator.",
    "`check_generator` in `Generator.h`",
    error="generator",
)
def host_generator(place: Place) -> None:
    torch.rand(4, device=place.device, generator=torch.Generator())


@rule("Autocast follows CUDA's lists: products in float16, and softmax in float32.", "`autocast_mode.h`")
def autocast_lists(place: Place) -> None:
    matrix = place.values().view(2, 2)
    with torch.autocast(place.device.type):
        product = matrix @ matrix
        dtypes = product.dtype, product.softmax(0).dtype
    require(dtypes == (torch.float16, torch.float32), f"the dtypes were {dtypes}")


@rule("A process that is forked after the device's first use cannot use it.", "`torch/cuda/__init__.py`")
def fork_after_use(place: Place) -> None:
    place.values()
    child = os.fork()
    if child == 0:
        status = 1
        try:
            torch.ones(1, device=place.device)
        except RuntimeError:
            status = 0
        finally:
            os._exit(status)
    require(os.waitpid(child, 0)[1] == 0, "the child was not refused")
