"""Codes for the use of an accelerator."""

from rankwise.records.codes.code import Code

PART = "Device"

CODES = (
    Code(
        "hard-coded-device",
        "A call that needs one vendor's device or backend failed on another device.",
        '`torch.cuda.synchronize()`, `.cuda()`, a `"cuda"` device and the `"nccl"` backend work on one '
        "vendor's hardware only. So do their counterparts for XPU.",
        "Use the generic form in the hint. `rankwise lint --fix` rewrites most of these without a run.",
    ),
    Code(
        "device-mismatch",
        "One operation was given tensors on different devices, or a tensor on a device it cannot use.",
        "Only indices, and 0-dim tensors in element-wise arithmetic, may stay on the host. "
        "The usual causes are a tensor with no `device=`, "
        "a plain attribute that `Module.to` does not move, and a host tensor in a group with no CPU backend.",
        "Make the tensor on the device, or keep it with `register_buffer`.",
    ),
    Code(
        "wrong-device",
        "Two ranks use one device in a collective; as a warning, a rank allocates on another rank's device.",
        "Every process starts on device 0. Object collectives, a device named with no index and "
        "`torch.load` then all go there. NCCL refuses two ranks on one device, and a stray allocation costs "
        "that device a whole context.",
        "Call `torch.accelerator.set_device_index(local_rank)` before the rank makes any tensor, and give "
        "`torch.load` a `map_location`.",
    ),
    Code(
        "stream-race",
        "Two streams touch the same bytes, at least one writes, and nothing orders them.",
        "On a GPU the result then depends on which kernel runs first. The virtual device tracks order, not "
        "time, so it finds the race in every run. A collective's `wait()` orders only the current stream. "
        "It is a warning when only an installed library can add the wait.",
        "Make the later stream wait, with `later.wait_stream(earlier)` or an event.",
    ),
    Code(
        "host-race",
        "The host touches memory that a non-blocking copy may still be using.",
        'After `.to("cpu", non_blocking=True)` the result may not be there yet, and after such a copy '
        "from pinned memory the source may not have been read yet. A Triton kernel that is given pinned "
        "memory counts as such a copy.",
        "Synchronize the copy's stream, or an event recorded after it, before the host reads or writes.",
    ),
    Code(
        "use-after-free",
        "Device memory is handed out again, or released, while it may still be in use.",
        "A freed tensor's memory goes back at once to the stream that allocated it, whatever other streams "
        "do with it. It is also reported for a tensor whose storage was resized to nothing.",
        "Call `tensor.record_stream(stream)`, or make the allocating stream wait before the tensor is freed.",
    ),
    Code(
        "dropped-stream",
        "`torch.compile` ignores a block that selects a stream, so its waits are not checked (a warning).",
        "Only Inductor keeps the streams inside a graph, and on torch 2.11 it does not either. The block's "
        "operators run on the current stream, as they do on a GPU. A wait that is missing does no harm "
        "there, but is a race in eager code or with another backend.",
        "Test the code without `torch.compile` too, or use the default backend on torch 2.13 or later.",
    ),
    Code(
        "out-of-bounds",
        "A Triton kernel reads or writes outside the memory of the tensor that its pointer came from.",
        "A GPU seldom notices, because the address usually belongs to another tensor, which is then read or "
        "overwritten. On the virtual device such a read gives zero, and such a write is dropped.",
        "Give the access a mask, such as `mask=offsets < count`, and check the grid and the strides.",
    ),
)
