"""The codes of the communication sanitizer."""

from rankwise.records.codes.code import Code

PART = "Communication"

CODES = (
    Code(
        "non-dense",
        "A tensor with gaps or repeated elements in memory was given to a collective, a send or a receive.",
        "Backends move one block of memory that starts at the tensor's first element. For a column, a "
        "strided slice or an expanded tensor that block holds other values. Depending on the backend and "
        "the call, the result is an error or wrong data with no error. The call is stopped before it runs.",
        "Pass `tensor.contiguous()`. If the call writes to the tensor, keep the copy in a variable and "
        "`copy_` it back.",
    ),
    Code(
        "aliased-output",
        "Two outputs of one call share memory, or an output overlaps an input where that is not allowed.",
        "`[torch.empty(n)] * world_size` is one tensor many times, so each rank's data overwrites the last. "
        "An all-to-all cannot run in place, and an all-gather or reduce-scatter only on the rank's own slot. "
        "The call is stopped before it runs.",
        "Give each output its own memory: `[torch.empty(n) for _ in range(world_size)]`.",
    ),
    Code(
        "layout-mismatch",
        "The two ends of a transfer keep their elements in different orders in memory.",
        "Bytes travel in memory order. A transposed or channels-last tensor that meets a row-major one "
        "arrives shuffled. `torch.linalg` results and `empty_like` of them are often column-major.",
        "Call `.contiguous()` on both ends, or allocate both with the same strides.",
    ),
    Code(
        "shape-mismatch",
        "The ranks gave one call tensors of different sizes.",
        "The backend aborts, hangs, or fills only part of a buffer. Common causes are a last batch that is "
        "shorter on one rank, and a rank that skipped a call, so that two unrelated calls meet. Shapes that "
        "differ only by flattening, such as `[2, 3]` and `[6]`, are accepted.",
        "Pad to a common size or exchange the sizes first. Check that every rank makes the same calls.",
    ),
    Code(
        "dtype-mismatch",
        "The ranks gave one call tensors of different dtypes.",
        "Nothing is converted on the way: the bytes of one type are read as another. Autocast on some ranks, "
        "`torch.tensor(0)` beside `torch.tensor(0.5)`, and buffers of the default dtype all cause this.",
        "Name the dtype where the tensor is made, or cast before the call.",
    ),
    Code(
        "op-mismatch",
        "The ranks called different collectives at the same point in a group's order.",
        "Collectives are paired only by their order in the group. When one rank makes a call more or fewer, "
        "its next call meets a different one. DDP, FSDP and DTensor communicate inside forward, backward, "
        "`state_dict` and `full_tensor`.",
        "Make the same collectives in the same order on every rank: move the call out of the condition.",
    ),
    Code(
        "order-mismatch",
        "The ranks made like calls in different orders, so unrelated values were combined.",
        "The calls fit each other, so no backend notices. It happens when ranks walk a dict or a set that "
        "was filled in different orders, or run FSDP modules in different orders. It is a warning when the "
        "ranks only use different keys, or when it rests on the names of variables.",
        "Walk `sorted(keys)`, and give every rank the same keys.",
    ),
    Code(
        "argument-mismatch",
        "The ranks disagree on a call's root, reduce operation or split sizes.",
        "Every rank must name the same `src`, `dst` and `op`. In an all-to-all, what rank A sends to rank B "
        "must be what B expects from A.",
        "Compute the argument from something that all ranks share. Exchange split sizes before the data.",
    ),
    Code(
        "group-mismatch",
        "The ranks did not create the same process groups in the same order.",
        "Groups are named by a counter. A rank that skips a `new_group` call, even for a group that it is "
        "not in, gives its next group the name of another.",
        "Call `new_group` for every group on every rank in one order, or use `new_subgroups_by_enumeration` "
        "or a `DeviceMesh`.",
    ),
    Code(
        "missing-rank",
        "A call can never finish, because a rank that it needs has ended without making it.",
        "Typical causes are a collective under `if rank == 0`, an early return, and ranks with different "
        "numbers of batches.",
        "Make the call on every member of the group. For uneven batches, trim or pad the data, or use "
        "`DistributedDataParallel.join()`.",
    ),
    Code(
        "deadlock",
        "Ranks wait for each other in a cycle.",
        "Each is blocked in a call that needs a call which another blocked rank has not made, or which is "
        "queued on its device behind one that waits. This is proved from the calls, not guessed from a "
        "time-out, so a slow rank is never reported.",
        "Use groups in one order on all ranks. Pair each send with a receive of the same tag, and exchange "
        "with `batch_isend_irecv`.",
    ),
    Code(
        "buffer-race",
        "A tensor was used while an asynchronous call was still using it.",
        "Until `wait()` returns, a call's outputs may not be read or written and its inputs may not be "
        "written. The result depends on timing, so it is reported even when it happened to be right.",
        "Call `wait()` on the handle first, or give the call a copy.",
    ),
    Code(
        "unwaited-work",
        "An asynchronous call was never waited for.",
        "Nothing says that it finished, and its errors are lost. On gloo, dropping the handle of an `isend` "
        "or `irecv` cancels the transfer.",
        "Keep every handle and call `wait()` on each.",
    ),
    Code(
        "thread-race",
        "Two threads of one rank make collectives on the same group in no fixed order.",
        "Collectives are paired by their order, and the threads can run in another order on each rank. "
        "`dcp.async_save` communicates from a thread.",
        "Give each thread its own group from `new_group()`, or wait for one thread before the other goes on.",
    ),
    Code(
        "lost-result",
        "A call's result went where the program cannot read it (a warning).",
        "`dist.all_reduce(x.contiguous())` changes `x` only if `x` was contiguous already; otherwise it "
        "changes a copy. Functional collectives return their result and leave their argument alone.",
        "Keep the copy or the returned tensor in a variable, and use that.",
    ),
    Code(
        "lost-gradient",
        "A gradient was lost because a tensor went through a collective (a warning).",
        "Autograd does not follow the calls of `torch.distributed`. It is reported when a backward pass or "
        "an optimizer step came after the call and the parameters behind the tensor never got a gradient, "
        "and when backward passes an in-place `all_reduce` with a different gradient on each rank.",
        "Use a differentiable collective, or put the local tensor back into the gathered list. If the cut is "
        "meant, send `tensor.detach()`.",
    ),
    Code(
        "replica-divergence",
        "Values that are taken to be equal on all ranks are not (a warning).",
        "Data-parallel parameters drift apart when a forward pass bypasses the wrapper or one rank changes "
        "them alone. A distributed checkpoint keeps one rank's copy of each plain value. A DTensor trusts "
        "that what is marked `Replicate()` is equal.",
        "Make the same change on every rank, or broadcast it. Save per-rank state under per-rank keys.",
    ),
)
