"""Each faulty program gives one finding, at the lines marked; with `fixed` it gives none."""

import inspect

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import rankwise
from tests.virtual.helpers import on_virtual, passes_on

DEVICE = "virtual"
FAULTS = []


def fault(code, ranks=1):
    def register(program):
        FAULTS.append(pytest.param(program, code, ranks, id=program.__name__))
        return program

    return register


def main_and_side():
    """The second starts after all that the first has been given so far."""
    main, side = torch.accelerator.current_stream(), torch.Stream(DEVICE)
    side.wait_stream(main)
    return main, side


@fault("stream-race")
def result_read_without_waiting(fixed):
    source = torch.ones(4, device=DEVICE)
    main, side = main_and_side()
    with side:
        doubled = source * 2  # fault
    if fixed:
        main.wait_stream(side)
    doubled.sum()  # fault


@fault("stream-race")
def input_overwritten_while_read(fixed):
    source = torch.ones(4, device=DEVICE)
    main, side = main_and_side()
    with side:
        source.sum()  # fault
    source.sum()
    if fixed:
        main.wait_event(side.record_event())
    source.zero_()  # fault


@fault("stream-race")
def event_recorded_too_early(fixed):
    values = torch.ones(4, device=DEVICE)
    main, side = main_and_side()
    done = side.record_event()
    with side:
        values.add_(1)  # fault
    if fixed:
        done.record(side)
    main.wait_event(done)
    values.cpu()  # fault


@fault("stream-race")
def columns_overlap(fixed):
    matrix = torch.ones(4, 6, device=DEVICE)
    _, side = main_and_side()
    with side:
        matrix[:, :3].mul_(2)  # fault
    matrix[:, 3 if fixed else 2 :].mul_(3)  # fault


@fault("stream-race")
def early_row_of_many(fixed):
    rows = torch.ones(300, 2, device=DEVICE)
    _, side = main_and_side()
    with side:
        for row in rows[1:]:
            row.zero_()  # fault
    rows[0 if fixed else 1].sum()  # fault


@fault("stream-race")
def indexed_while_written(fixed):
    table, rows = torch.ones(4, 2, device=DEVICE), torch.arange(2, 4, device=DEVICE)
    _, side = main_and_side()
    with side:
        (table[0] if fixed else table).add_(1)  # fault
    table.index_fill_(0, rows, 0)  # fault


@fault("stream-race")
def weight_changed_before_backward(fixed):
    weight, inputs = (torch.ones(2, 2, device=DEVICE, requires_grad=True) for _ in range(2))
    product, seed = inputs @ weight, torch.ones(2, 2, device=DEVICE)
    main, side = main_and_side()
    with side:
        weight.data.mul_(2)  # fault
    if fixed:
        main.wait_stream(side)
    product.backward(seed)  # fault


@fault("stream-race")
def copied_to_another_device_too_early(fixed):
    values = torch.ones(4, device=DEVICE)
    main, side = main_and_side()
    with side:
        values.add_(1)  # fault
    if fixed:
        main.wait_stream(side)
    values.to("virtual:1").sum()  # fault


@fault("stream-race")
def offloaded_and_fetched_on_two_streams(fixed):
    values, host = torch.ones(4, device=DEVICE), torch.empty(4, pin_memory=True)
    main, side = main_and_side()
    with side:
        host.copy_(values, non_blocking=True)  # fault
    if fixed:
        main.wait_stream(side)
    host.to(DEVICE, non_blocking=True)  # fault


@fault("stream-race", ranks=2)
def collective_waited_on_another_stream(fixed):
    total = torch.ones(4, device=DEVICE)
    main, side = main_and_side()
    work = dist.all_reduce(total, async_op=True)  # fault
    with side:
        work.wait()
    if fixed:
        main.wait_stream(side)
    total.sum()  # fault


@fault("stream-race", ranks=2)
def collective_reads_another_streams_result(fixed):
    total = torch.ones(4, device=DEVICE)
    main, side = main_and_side()
    with side:
        total.add_(1)  # fault
    if fixed:
        main.wait_stream(side)
    dist.all_reduce(total)  # fault


def host_reader(read):
    def program(fixed):
        host = torch.ones(2, device=DEVICE).to("cpu", non_blocking=True)  # fault
        if fixed:
            torch.accelerator.current_stream().record_event().synchronize()
        read(host)

    return program


@fault("host-race")
def older_view_of_the_target_is_read(fixed):
    host = torch.empty(2, 4, pin_memory=True)
    first, second = host
    host[0].copy_(torch.ones(4, device=DEVICE), non_blocking=True)  # fault
    (second if fixed else first).sum()  # fault


@fault("host-race")
def wrong_stream_synchronized(fixed):
    values = torch.ones(4, device=DEVICE)
    main, side = main_and_side()
    with side:
        host = values.to("cpu", non_blocking=True)  # fault
    (side if fixed else main).synchronize()
    host.sum()  # fault


@fault("stream-race")
def masked_read_ends_after_its_wait(fixed):
    values = torch.ones(4, device=DEVICE)
    main, side = main_and_side()
    with side:
        chosen = values[values > 0]  # fault
    if fixed:
        main.wait_stream(side)
    chosen.sum()  # fault


@fault("host-race")
def only_the_stream_waits(fixed):
    values = torch.ones(4, device=DEVICE)
    main, side = main_and_side()
    with side:
        host = values.to("cpu", non_blocking=True)  # fault
    main.wait_stream(side)
    if fixed:
        values.sum().item()
    host.sum()  # fault


@fault("host-race")
def pinned_source_refilled(fixed):
    host = torch.zeros(4, pin_memory=not fixed)
    for step in range(3):
        host.fill_(step)  # fault
        host.to(DEVICE, non_blocking=True)  # fault
        host.sum()


@fault("host-race")
def pinned_source_refilled_through_numpy(fixed):
    host = torch.zeros(4, pin_memory=True)
    array = host.numpy()
    copy = host.to(DEVICE, non_blocking=not fixed)  # fault
    array[:] = 1
    copy.sum().item()  # fault


@fault("use-after-free")
def freed_under_a_side_stream(fixed):
    source = torch.ones(64, device=DEVICE)
    _, side = main_and_side()
    with side:
        source.sum()  # fault
    if fixed:
        source.record_stream(side)
    del source  # fault
    torch.zeros(64, device=DEVICE)  # fault


@fault("use-after-free")
def prefetched_batch_replaced(fixed):
    main, side = main_and_side()
    for step in range(3):
        if fixed:
            side.wait_stream(main)
        with side:
            items = torch.full((8,), step, device=DEVICE)  # fault
        main.wait_stream(side)
        items.sum()  # fault
        del items  # fault


@fault("use-after-free")
def storage_released_under_a_side_stream(fixed):
    source = torch.ones(64, device=DEVICE)
    main, side = main_and_side()
    with side:
        source.sum()  # fault
    source.untyped_storage().resize_(0)  # fault
    if fixed:
        main.wait_stream(side)
    torch.zeros(64, device=DEVICE)  # fault


@fault("use-after-free")
def new_buffer_filled_on_a_stream_that_has_not_waited(fixed):
    main, side = main_and_side()
    torch.ones(4096, device=DEVICE).sum()  # fault
    buffer = torch.empty(4096, device=DEVICE)  # fault
    if fixed:
        side.wait_stream(main)
    with side:
        buffer.zero_()  # fault


@fault("use-after-free")
def released_storage_used(fixed):
    values = torch.ones(64, device=DEVICE)
    values.untyped_storage().resize_(256 if fixed else 128)
    values.sum()  # fault


def marked_lines(program):
    return {line.strip() for line in inspect.getsourcelines(program)[0] if line.rstrip().endswith("# fault")}


@pytest.mark.parametrize(("program", "code", "ranks"), FAULTS)
def test_fault_is_found_at_its_lines(program, code, ranks):
    ran = on_virtual(program, False, ranks=ranks)
    assert set(ran.codes) == {code}, ran
    assert len(ran.codes) == 1, ran
    assert set(ran.sources) == marked_lines(program), ran


@pytest.mark.parametrize(("program", "code", "ranks"), FAULTS)
def test_fixed_program_is_clean(program, code, ranks):
    ran = on_virtual(program, True, ranks=ranks)
    assert not ran.findings, ran


@pytest.mark.parametrize(
    "read",
    [
        lambda host: host.tolist(),
        lambda host: host.numpy().sum(),
        lambda host: host.numpy()[-1],
        lambda host: host[0].item(),
        lambda host: str(host),
        lambda host: host.clone(),
        lambda host: torch.cat([host, host]),
        lambda host: host.double(),
        lambda host: torch.save(host, "/dev/null"),
        lambda host: dist.all_reduce(host),
    ],
)
def test_every_way_to_read_an_unfinished_copy_is_seen(read):
    ran = on_virtual(host_reader(read), False, ranks=1)
    assert ran.codes == ["host-race"], ran
    assert not on_virtual(host_reader(read), True, ranks=1).findings


@passes_on(1)
def test_metadata_of_an_unfinished_copy_may_be_used():
    host = torch.ones(2, 2, device=DEVICE).to("cpu", non_blocking=True)
    views = host.t(), host[0], host.view(4), host.detach(), host.contiguous(), host.to("cpu"), host.chunk(2)
    assert host.is_pinned()
    assert torch.empty_like(host).shape == host.new_zeros(2, 2).shape
    assert views[0].to(DEVICE).sum().item() == 4


@pytest.mark.parametrize(
    "wait",
    [
        lambda values: values.nonzero(),
        lambda values: values[values > 0],
        lambda values: values.unique(),
        lambda values: values.__setitem__(values > 0, values.sum()),
        lambda values: values.index_put_((values > 0,), torch.tensor(1.0), accumulate=True),
        lambda values: torch.equal(values, values),
        lambda values: torch.tensor([1], device=DEVICE),
        lambda values: torch.accelerator.current_stream().query(),
        lambda values: dist.barrier(device_ids=[0]),
    ],
)
@passes_on(1)
def test_calls_that_make_the_host_wait_on_cuda_do_so_here(wait):
    values = torch.ones(2, device=DEVICE)
    host = values.to("cpu", non_blocking=True)
    wait(values)
    assert host.tolist() == [1, 1]


def test_unwaited_collective_is_one_finding_with_or_without_the_sanitizer():
    def program():
        total = torch.ones(4, device=DEVICE)
        work = dist.all_reduce(total, async_op=True)
        total / 2
        work.wait()

    assert on_virtual(program, sanitize=False).codes == ["stream-race"]
    assert on_virtual(program).codes == ["buffer-race"]


def test_an_ignored_code_is_not_reported():
    def program():
        with rankwise.ignore("stream-race"):
            result_read_without_waiting(False)

    assert not on_virtual(program, ranks=1).findings


@passes_on(1)
def test_a_tensor_freed_while_an_error_unwinds_leaves_the_error_alone():
    def fail():
        source = torch.ones(4, device=DEVICE)
        source.record_stream(torch.Stream(DEVICE))
        return source

    with pytest.raises(ZeroDivisionError):
        _ = fail(), 1 / 0


@passes_on(1)
def test_two_views_race_exactly_when_they_share_an_element():
    from rankwise.virtual import faults

    dimensions = st.lists(st.tuples(st.integers(1, 4), st.integers(0, 12)), min_size=1, max_size=3)
    views = st.tuples(dimensions, st.integers(0, 12))
    seen = []
    faults.listener = seen.append

    def view(base, shape, offset):
        return base.as_strided(*zip(*shape, strict=True), offset)

    @settings(max_examples=300, derandomize=True, deadline=None, database=None)
    @given(views, views)
    def check(first, second):
        seen.clear()
        base, numbers = torch.zeros(128, device=DEVICE), torch.arange(128)
        with main_and_side()[1]:
            view(base, *first).sum()
        view(base, *second).fill_(1)
        torch.accelerator.synchronize()
        assert bool(seen) == bool(
            torch.isin(view(numbers, *first).flatten(), view(numbers, *second).flatten()).any()
        )

    check()


@passes_on(1)
def test_an_array_may_be_taken_before_the_wait_and_read_after_it():
    for _ in range(3):
        counts = torch.ones(4, device=DEVICE).to("cpu", non_blocking=True).numpy()
        torch.accelerator.current_stream().record_event().synchronize()
        assert counts.sum() == 4
    torch.ones(4, device=DEVICE).to("cpu", non_blocking=True).numpy()
    assert torch.ones(4).pin_memory().sum() == 4


def test_a_crash_is_still_a_crash_while_an_array_is_watched():
    def program():
        import ctypes

        counts = torch.ones(4, device=DEVICE).to("cpu", non_blocking=True).numpy()
        ctypes.string_at(0)
        return counts

    assert on_virtual(program, ranks=1).codes == ["rank-crashed"]
