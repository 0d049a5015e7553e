"""Which calls make the host wait. A probe starts a copy to the host, makes its call, and reads the copy."""

import time
from collections.abc import Callable

import torch

from rankwise.devices.conformance.place import Place, expect
from rankwise.doctor.rules.rule import Topic, keep_busy

TOPIC = Topic("When the host waits")
rule = TOPIC.rule
_INDEXING = "`expandTensors` in `IndexingUtils.h`"
_ASSIGNING = "`canDispatchToMaskedFill` in `TensorAdvancedIndexingUtils.h`"
_REPEATING = "`repeat_interleave_common` in `Repeat.h`"


def read_copy_after(place: Place, call: Callable[[torch.Tensor], object]) -> None:
    source, values = place.values(), place.values()
    expected = source.cpu()
    host = torch.zeros(4).pin_memory()  # A copy to pageable memory may itself wait.
    keep_busy(place)
    host.copy_(source, non_blocking=True)
    call(values)
    expect(host, expected)


@rule(
    "A non-blocking copy to pinned memory does not wait, so its values may not have arrived.",
    '`copy_kernel_cuda` in `Copy.cu`, and "API synchronization behavior" in `cuda_runtime_api.h`',
    "wrong",
)
def no_wait(place: Place) -> None:
    read_copy_after(place, lambda values: values.sum())


@rule("`item()` waits for the current stream.", "`_local_scalar_dense_cuda` in `CUDAScalar.cu`")
def item(place: Place) -> None:
    read_copy_after(place, lambda values: values.sum().item())


@rule(
    "A blocking copy waits for the current stream, even one to the device.",
    "`copy_kernel_cuda` in `Copy.cu`, and `memcpy_and_sync` in `CUDAFunctions.h`",
)
def blocking_copy(place: Place) -> None:
    read_copy_after(place, lambda values: torch.ones(1).to(values.device))


@rule(
    "An operator whose output's size depends on data waits.",
    "`Nonzero.cu`; the others tagged `dynamic_output_shape` are assumed to do the same",
)
def dynamic_size(place: Place) -> None:
    read_copy_after(place, lambda values: values.nonzero())


@rule("`x[mask]` waits, if the mask is on the device.", _INDEXING)
def device_mask(place: Place) -> None:
    read_copy_after(place, lambda values: values[values > 0])


@rule("`x[mask]` does not wait, if the mask is on the host.", _INDEXING, "wrong")
def host_mask(place: Place) -> None:
    read_copy_after(place, lambda values: values[torch.ones(4, dtype=torch.bool)])


@rule("`x[positions]` waits, if they are on the host.", _INDEXING)
def host_positions(place: Place) -> None:
    read_copy_after(place, lambda values: values[torch.arange(2)])


@rule("`x[positions]` does not wait, if they are on the device.", _INDEXING, "wrong")
def device_positions(place: Place) -> None:
    read_copy_after(place, lambda values: values[torch.arange(2, device=values.device)])


@rule("`x[mask] = 0` is a fill, and does not wait.", _ASSIGNING, "wrong")
def number_under_mask(place: Place) -> None:
    def assign(values: torch.Tensor) -> None:
        values[values > 0] = 0

    read_copy_after(place, assign)


@rule("`x[mask] = tensor` waits, if the tensor is on the device.", _ASSIGNING)
def tensor_under_mask(place: Place) -> None:
    def assign(values: torch.Tensor) -> None:
        values[values > 0] = values.sum()

    read_copy_after(place, assign)


@rule("`x[positions] = 0` waits, to copy the number.", "`_index_put_impl_` in `TensorAdvancedIndexing.cpp`")
def number_at_positions(place: Place) -> None:
    def assign(values: torch.Tensor) -> None:
        values[torch.arange(2, device=values.device)] = 0

    read_copy_after(place, assign)


@rule("`repeat_interleave` with a tensor of repeats waits.", _REPEATING)
def repeats(place: Place) -> None:
    read_copy_after(place, lambda values: values.repeat_interleave(torch.ones_like(values).long()))


@rule("With `output_size=`, it does not wait.", _REPEATING, "wrong")
def repeats_with_size(place: Place) -> None:
    def repeat(values: torch.Tensor) -> None:
        values.repeat_interleave(torch.ones_like(values).long(), output_size=4)

    read_copy_after(place, repeat)


@rule("A fill waits, if its value is a tensor on the device.", "`masked_fill__cuda` in `Indexing.cu`")
def tensor_as_number(place: Place) -> None:
    read_copy_after(place, lambda values: values.masked_fill(values > 0, values.sum()))


@rule("`svd`, `eigh` and what is built on them wait.", "`_linalg_svd_out` in `BatchLinearAlgebra.cpp`")
def decomposition(place: Place) -> None:
    read_copy_after(place, lambda values: torch.linalg.svdvals(values.view(2, 2)))


@rule("`isin` waits, if it has many values to look among.", "`isin_sorting` in `TensorCompare.cpp`")
def search_by_sorting(place: Place) -> None:
    read_copy_after(place, lambda values: torch.isin(values, values.repeat(8)))


@rule("A `query()` that is true counts as a wait.", "`cudaEventQuery` in `cuda_runtime_api.h`")
def true_query(place: Place) -> None:
    def poll(values: torch.Tensor) -> None:
        event = torch.accelerator.current_stream().record_event()
        while not event.query():
            time.sleep(0.01)

    read_copy_after(place, poll)


@rule(
    "`elapsed_time` does not wait, and refuses unfinished events.",
    "`elapsedTime` in `InlineEvent.h`",
    error="must be completed",
)
def elapsed_time(place: Place) -> None:
    start, end = (torch.Event(place.device, enable_timing=True) for _ in range(2))
    start.record()
    keep_busy(place)
    end.record()
    start.elapsed_time(end)
