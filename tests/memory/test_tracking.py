"""Tracking on the CPU, in this process. What needs an accelerator is in test_on_devices.py."""

import contextlib
import copy
import gc
import linecache
import threading

import pytest
import torch

import rankwise
from rankwise.memory import current, track
from rankwise.memory.live.listening import Listener
from rankwise.records.finding import FindingError
from rankwise.support.errors import UsageError
from rankwise.support.units import format_size

MiB = 2**20


@pytest.fixture(autouse=True)
def _keep_deliberate_warnings_out_of_the_summary(monkeypatch):
    monkeypatch.setattr(
        "rankwise.memory.live.tracker.listeners", [Listener(lambda _finding: None, lambda _curve: None)]
    )


def block(mebibytes):
    return torch.empty(mebibytes * MiB, dtype=torch.uint8)


def source(holding):
    return linecache.getline(holding.path, holding.line).strip()


def failure_of(body, *arguments, **options):
    with pytest.raises(FindingError) as raised, track(*arguments, **options) as tracker:
        body(tracker)
    return raised.value.finding


def codes(tracker):
    return [finding.code for finding in tracker.findings]


def test_the_peak_is_exact_and_over_the_baseline():
    older = block(8)
    with track() as tracker:
        first, second = block(3), block(2)
        del first
        assert tracker.peak_bytes == 5 * MiB
        third = block(1)
    usage = tracker.usage
    assert (usage.device, usage.peak_bytes, usage.final_bytes) == ("cpu", 5 * MiB, 3 * MiB)
    assert sum(holding.bytes for holding in usage.holdings) == 5 * MiB
    del older, second, third


def test_freeing_an_older_tensor_makes_room():
    older = block(8)
    with track() as tracker:
        del older
        block(9)
    assert tracker.peak_bytes == MiB


def test_older_garbage_makes_no_room():
    gc.disable()
    try:
        cycle = [block(8)]
        cycle.append(cycle)
        del cycle
        with track() as tracker:
            gc.collect()
            block(9)
    finally:
        gc.enable()
    assert tracker.peak_bytes == 9 * MiB


def in_a_thread(_tensor):
    thread = threading.Thread(target=block, args=(4,))
    thread.start()
    thread.join()


@pytest.mark.parametrize(
    "allocate",
    [
        torch.median,  # Its kernel sorts a copy.
        lambda tensor: tensor.untyped_storage().resize_(8 * MiB),
        copy.deepcopy,
        lambda tensor: torch.UntypedStorage(4 * MiB),
        in_a_thread,
    ],
    ids=["inside a kernel", "resize of an older storage", "deepcopy", "bare storage", "thread"],
)
def test_what_no_operator_returns_is_seen(allocate):
    tensor = torch.zeros(MiB)
    with track() as tracker:
        allocate(tensor)
    assert tracker.peak_bytes >= 4 * MiB


@pytest.mark.parametrize(
    ("budget", "limit"), [("2MiB", 2 * MiB), ("1.5 MB", 1_500_000), ("2m", 2 * MiB), (9, 9)]
)
def test_a_budget_holds_to_the_byte(budget, limit):
    with track(budget) as tracker:
        torch.empty(limit, dtype=torch.uint8)
    assert "over-budget" not in codes(tracker)
    assert failure_of(lambda _: torch.empty(limit + 1, dtype=torch.uint8), budget).code == "over-budget"


def train(_tracker=None, steps=2):
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False) for _ in range(4)))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        loss = model(torch.ones(1024, 512)).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)


def test_over_budget_gives_limit_actual_kinds_and_lines():
    finding = failure_of(train, "20MiB")
    assert "20.0 MiB and the peak is 2" in finding.message
    for share in ("8.0 MiB optimizer state", "4.0 MiB parameters", "4.0 MiB gradients", "MiB activations"):
        assert share in finding.details
    assert any(at.source == "optimizer.step()" and "optimizer state" in at.note for at in finding.locations)


@pytest.mark.parametrize("on_a_thread", [False, True])
def test_backward_is_traced_to_a_forward_line_that_allocated_nothing(on_a_thread):
    table = torch.zeros(1024, 1024, requires_grad=True)
    with track() as tracker:
        row = table[3]
        loss = row.sum()
        if on_a_thread:
            thread = threading.Thread(target=loss.backward)
            thread.start()
            thread.join()
        else:
            loss.backward()
    largest = tracker.usage.holdings[0]
    assert (source(largest), largest.kind, largest.bytes) == ("row = table[3]", "gradients", 4 * MiB)


def test_summing_out_of_place_is_named():
    def loss(weight):
        first = (weight * 2).sum()
        return first + (weight * 3).sum()

    weight = torch.zeros(MiB)
    with track() as tracker:
        torch.func.grad(loss)(weight)
    (spike,) = tracker.findings
    assert "summing gradients in backward" in spike.message
    assert any("out of place, inside a torch.func transform" in at.note for at in spike.locations)


def test_a_spike_in_every_step_is_saved_in_every_step():
    with track() as tracker:
        kept = torch.ones(MiB)
        for _ in range(10):
            torch.cat([kept] * 3).sum()
    (spike,) = tracker.findings
    assert "would save 12.0 MiB, for a peak of 4.0 MiB" in spike.message
    assert spike.locations[0].source == "torch.cat([kept] * 3).sum()"


def test_phases_have_their_own_peaks_and_budgets():
    def body(tracker):
        with tracker.phase("load"):
            kept = block(2)
        for size in (1, 4, 1):
            with current().phase("work"):
                block(size)
        with tracker.phase("tidy", "1MiB", at_end=True):
            del kept
        peaks.update({name: usage.peak_bytes // MiB for name, usage in tracker.phases.items()})

    peaks = {}
    finding = failure_of(body, "5MiB", phases={"load": "3MiB", "work": "4MiB"})
    assert peaks == {"load": 2, "work": 6, "tidy": 2}
    assert "phase 'work' in visit 2 is 4.0 MiB and the peak is 6.0 MiB" in finding.message
    assert finding.details.count("also error[over-budget]") == 1


def test_a_phase_budget_that_is_never_used_is_an_error():
    with pytest.raises(UsageError, match="did you mean 'forward'"):  # noqa: SIM117
        with track(phases={"forward": 1}) as tracker, tracker.phase("foward"):
            block(1)
    with pytest.raises(UsageError, match="no phase with a budget was entered"), track(phases={"forward": 1}):
        block(1)


def test_a_phase_that_only_some_runs_enter_is_a_warning(monkeypatch):
    heard = []
    monkeypatch.setattr(
        "rankwise.memory.live.tracker.listeners", [Listener(heard.append, lambda _curve: None)]
    )
    with (
        track(phases={"train": "2MiB", "save": "2MiB"}) as tracker,
        tracker.phase("train"),
        tracker.phase("data"),
    ):
        block(1)
    assert [(finding.code, "'save'" in finding.message) for finding in heard] == [("slack-budget", True)]


def test_warm_up_is_not_counted():
    workspaces = []
    with track(warm_up=lambda: workspaces.append(block(8))) as tracker:
        block(1)
    assert (len(workspaces), tracker.peak_bytes) == (1, MiB)


def test_trackers_nest():
    with track() as outer:
        kept = block(2)
        with track(warm_up=True) as inner:
            block(3)
        block(4)
    assert (inner.peak_bytes, outer.peak_bytes) == (3 * MiB, 6 * MiB)
    del kept


def run_steps(tracker, keep):
    kept = []
    for step in range(6):
        output = torch.ones(MiB // 4)
        kept.append(keep(step, output))
        tracker.step()


def test_growth_in_every_step_is_a_leak():
    finding = failure_of(lambda tracker: run_steps(tracker, lambda _, output: output))
    assert (finding.code, finding.locations[0].source) == ("memory-leak", "output = torch.ones(MiB // 4)")
    assert "grew by 1.0 MiB in each of 5 steps" in finding.message


@pytest.mark.parametrize(
    "keep",
    [lambda _, output: output.sum(), lambda step, output: output if step < 3 else None],
    ids=["scalars", "a cache that fills"],
)
def test_other_growth_is_no_leak(keep):
    with track() as tracker:
        run_steps(tracker, keep)
    assert "memory-leak" not in codes(tracker)


@pytest.mark.parametrize(
    ("kept_in", "is_leak"),
    [
        (range(0, 13, 4), True),
        (range(3, 13), True),
        (range(0, 8, 2), False),
        (range(10, 13), False),
        ((1, 2, 5, 11), False),
    ],
    ids=["every fourth", "after warming up", "stops", "only at the end", "irregular"],
)
def test_growth_that_skips_steps(kept_in, is_leak):
    kept = []
    with contextlib.suppress(FindingError), track() as tracker:
        for step in range(13):
            kept += [torch.ones(MiB // 4)] if step in kept_in else []
            tracker.step()
    leaks = [finding.message for finding in tracker.findings if finding.code == "memory-leak"]
    average = format_size(len(set(kept_in) - {0}) * MiB // 12)
    assert leaks == [f"memory on cpu grew by {average} a step on average over 12 steps"] * is_leak


def test_steps_are_inferred_from_the_optimizer():
    with track() as clean:
        train(steps=5)
    assert "memory-leak" not in codes(clean)

    weight = torch.ones(4096, requires_grad=True)
    optimizer, outputs = torch.optim.SGD([weight]), []
    with track() as leaky:
        for _ in range(5):
            outputs.append(weight.exp())
            optimizer.step()
    assert [(finding.code, finding.severity) for finding in leaky.findings] == [("memory-leak", "warning")]


@pytest.mark.parametrize("then_backward", [False, True])
def test_steps_are_inferred_from_the_last_phase(then_backward):
    outputs = []
    with track() as tracker:
        for _ in range(5):
            with tracker.phase("forward"):
                outputs.append(block(1))
        while then_backward and outputs:
            with tracker.phase("backward"):
                outputs.pop()
    assert ("memory-leak" in codes(tracker)) != then_backward


@pytest.mark.parametrize(
    ("budget", "size", "is_slack"), [("1TB", 1, True), ("50MiB", 1, False), ("1k", 0, True)]
)
def test_a_budget_that_cannot_fail(budget, size, is_slack):
    with track(budget) as tracker:
        block(size)
    assert ("slack-budget" in codes(tracker)) == is_slack


def test_an_ignored_code_does_not_fail():
    with rankwise.ignore("over-budget"), track(1) as tracker:
        block(1)
    assert tracker.peak_bytes == MiB


def test_the_blocks_own_error_wins():
    def fail():
        block(1)
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"), track(1) as tracker:
        fail()
    assert tracker.peak_bytes == MiB


def test_out_of_memory_keeps_its_type_and_is_explained():
    def fail():
        kept = torch.ones(MiB)
        return kept, torch.empty(2**60, dtype=torch.uint8)

    with pytest.raises(RuntimeError, match="can't allocate memory"), track() as tracker:
        fail()
    finding = tracker.findings[0]
    assert finding.code == "out-of-memory"
    assert "kept = torch.ones(MiB)" in [at.source for at in finding.locations]


@pytest.mark.parametrize("device", ["meta", "hpu", "cuda:99", "abacus"])
def test_a_device_that_cannot_be_measured_says_so(device):
    with pytest.raises(UsageError, match="cannot be measured"), track("1MiB", device=device):
        pass


def test_misuse():
    with pytest.raises(UsageError, match="is not a size"):
        track("lots")
    with pytest.raises(UsageError, match="not running"):
        track().step()
    with pytest.raises(UsageError, match="no memory tracker"):
        current()


def test_compiled_code_runs_under_a_tracker():
    model = torch.nn.Linear(512, 512, bias=False)
    with track() as tracker:
        torch.compile(model, backend="aot_eager", fullgraph=True)(torch.ones(1, 512)).sum().backward()
    assert tracker.usage.kinds["gradients"] == MiB
