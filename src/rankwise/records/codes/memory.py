"""The codes of memory budgets, tracking and snapshots."""

from rankwise.records.codes.code import Code

PART = "Memory"

CODES = (
    Code(
        "over-budget",
        "A test, a tracked block or one of its phases used more memory than its budget.",
        "The measure is active bytes over what was active when tracking began. Active bytes include "
        "tensors that were freed while another stream still held them, because the allocator cannot "
        "reuse those. The finding lists what was alive at the peak, by kind and by line. It is a warning "
        "only where an `fsdp_budget` is missed by an all-gather that FSDP2 itself holds too long.",
        "Start with the largest line. If it is a workspace that a library allocates on first use, "
        "run that code once in `track(warm_up=...)`.",
    ),
    Code(
        "out-of-memory",
        "The device could not serve an allocation.",
        "Either live tensors filled the device, or its free memory lay in pieces too small for the "
        "request. The finding gives the request, the limit and what was alive.",
        "Shrink the largest holders. Under a `memory_budget` marker or `track()`, every allocation has "
        "its line.",
    ),
    Code(
        "memory-spike",
        "Short-lived allocations set the peak.",
        "A chain of out-of-place operators holds several copies of a large tensor for a moment. So does "
        "autograd, when a tensor is used more than once and its gradients are summed out of place.",
        "Work in place, in chunks or in a fused operator. The finding says how far the peak would fall.",
    ),
    Code(
        "memory-leak",
        "Memory grows from step to step.",
        "Something keeps a tensor of every step: often a list of outputs, or a loss that still has its "
        "graph. It is an error where steps are marked with `Tracker.step()`, and a warning where they are "
        "inferred from the optimizer or from a repeated phase.",
        "Keep `tensor.item()` or `tensor.detach().cpu()` in place of the tensor, or clear the container.",
    ),
    Code(
        "slack-budget",
        "A budget is so loose that it cannot fail.",
        "It is more than the device has, or at least 100 times what was used. The usual causes are a "
        "wrong unit and work that runs on another device than the one measured.",
        "Set the budget a little above the peak that the finding gives.",
    ),
)
