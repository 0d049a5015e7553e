import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwise.memory.analysis.origin import read_stack
from rankwise.memory.analysis.replay import replay_snapshot
from rankwise.memory.snapshots.analysis import analyse_file
from tests.memory.snapshots import (
    TORCH,
    Allocator,
    MiB,
    in_backward,
    in_optimizer,
    native,
    python,
    training,
    write,
)

moves = st.lists(st.tuples(st.sampled_from("aafhr"), st.integers(1, 5000)), min_size=1, max_size=40)


def play(moves, **options):
    allocator = Allocator(**options)
    allocator.alloc(7)
    live, held = [], []
    for move, number in moves:
        if move == "a":
            live.append(allocator.alloc(number))
        elif move in "fh" and live:
            address = live.pop(number % len(live))
            allocator.free(address, held=move == "h")
            held += [address] * (move == "h")
        elif held:
            allocator.release(held.pop(number % len(held)))
    return allocator


@settings(max_examples=400)
@given(moves, st.integers(0, 60))
def test_the_curve_is_exact_wherever_the_ring_buffer_starts(moves, skip):
    allocator = play(moves)
    skip = min(skip, len(allocator.events))
    whole = replay_snapshot(allocator.snapshot())[0].trace
    cut = replay_snapshot(allocator.snapshot(skip=skip))[0].trace
    assert cut.allocated.tolist() == allocator.allocated[skip:]
    assert cut.active.tolist() == whole.active.tolist()[skip:]
    assert whole.active[-1] == sum(block["requested_size"] for block in allocator.blocks.values())


@pytest.mark.parametrize("left_out", ["free_requested", "free_completed"])
def test_a_trace_with_half_of_each_free(left_out):
    snapshot = training().snapshot(skip=4)
    snapshot["device_traces"] = [[e for e in snapshot["device_traces"][0] if e["action"] != left_out]]
    trace = replay_snapshot(snapshot)[0].trace
    assert (trace.allocated.max(), trace.active.max(), trace.allocated[-1]) == (
        120 * MiB,
        120 * MiB,
        16 * MiB,
    )


def test_addresses_with_the_top_bit_set_as_on_xpu():
    allocator = play([("a", 100), ("a", 50), ("f", 0)], first_address=0xFF00_0000_0000_0000)
    assert replay_snapshot(allocator.snapshot())[0].trace.allocated.max() == 157


def test_peak_lines_and_spike(memory_command, tmp_path):
    ran = memory_command(write(tmp_path / "a.pickle", training().snapshot(device=1)))
    (device,) = ran.document["devices"]
    assert (ran.status, device["index"], device["peak_bytes"]) == (0, 1, 120 * MiB)
    sizes = {holding["line"]: holding["bytes"] for holding in device["peak"]["holdings"]}
    assert sizes == {10: 64 * MiB, 11: 40 * MiB, 3: 16 * MiB}
    (spike,) = ran.document["findings"]
    assert (spike["code"], spike["severity"]) == ("memory-spike", "warning")
    assert "would save 40.0 MiB" in spike["message"]
    assert spike["locations"][0]["line"] == 11
    assert "/jobs/train.py:10" in ran.out


def test_memory_that_a_stream_holds_is_active_but_not_allocated(memory_command, tmp_path):
    allocator = Allocator()
    allocator.free(allocator.alloc(4))
    allocator.free(allocator.alloc(8 * MiB, python(1)), held=True)
    allocator.alloc(10 * MiB, python(2))
    (device,) = memory_command(write(tmp_path / "a.pickle", allocator)).document["devices"]
    assert (device["peak_bytes"], device["peak_active_bytes"]) == (10 * MiB, 18 * MiB)
    assert device["peak"]["kinds"]["freed but still held by a stream"] == 8 * MiB


def test_an_ordinary_free_is_not_drawn_as_held(tmp_path):
    (timeline,) = analyse_file(write(tmp_path / "a.pickle", training())).timelines
    assert [point[1] for point in timeline.points] == [point[2] for point in timeline.points]


def test_old_format_with_history_and_no_addresses(memory_command, tmp_path):
    blocks = [
        {"size": 512, "state": "active_allocated", "history": [{"real_size": 40, "frames": python(5)}]},
        {"size": 1024, "state": "inactive", "history": [{"real_size": 1000, "frames": python(6)}]},
        {"size": 512, "state": "active_allocated"},
    ]
    segments = [{"device": 0, "address": 4096, "total_size": 2048, "blocks": blocks}]
    # The oldest files are a bare list of segments.
    for snapshot in (segments, {"segments": segments, "device_traces": [[{"action": "snapshot"}]]}):
        ran = memory_command(write(tmp_path / "old.pickle", snapshot))
        (device,) = ran.document["devices"]
        assert device["peak_bytes"] == 552
        assert device["fragmentation"]["trapped_bytes"] == 1024
        assert "/jobs/train.py:5" in ran.out
        assert "final state" in ran.out


def test_out_of_memory_from_fragmentation(memory_command, tmp_path):
    allocator = Allocator()
    allocator.alloc(60 * MiB, python(1))
    allocator.cache = [[{"address": at, "size": 20 * MiB, "state": "inactive"}] for at in (1, 2, 3)]
    allocator.event("oom", size=30 * MiB, device_free=MiB, frames=python(9))
    ran = memory_command(write(tmp_path / "a.pickle", allocator))
    (finding,) = ran.document["findings"]
    assert (ran.status, finding["code"]) == (1, "out-of-memory")
    assert "30.0 MiB" in finding["message"]
    assert [at["line"] for at in finding["locations"]] == [9, 1]
    assert "fragmentation" in finding["hint"]


@pytest.mark.parametrize("leaks", [False, True])
def test_growth_between_optimizer_steps(memory_command, tmp_path, leaks):
    allocator = Allocator()
    for _ in range(5):
        output = allocator.alloc(MiB, python(4))
        allocator.free(allocator.alloc(8, in_optimizer(6)))
        if not leaks:
            allocator.free(output)
    findings = memory_command(write(tmp_path / "a.pickle", allocator)).document["findings"]
    lines = [finding["locations"][0]["line"] for finding in findings if finding["code"] == "memory-leak"]
    assert lines == [4] * leaks


def test_comparison_names_the_line_that_differs(memory_command, tmp_path):
    files = [write(tmp_path / f"rank{rank}.pickle", training((64 + 32 * rank) * MiB)) for rank in range(2)]
    ran = memory_command(*files)
    (difference,) = ran.document["comparison"]["differences"]
    assert (difference["where"], difference["bytes"]) == ("train.py:10", [64 * MiB, 96 * MiB])
    assert "rank1.pickle peaks 32.0 MiB higher than rank0.pickle" in ran.out


def as_stack(frames):
    return tuple((frame["filename"], frame["line"], frame["name"]) for frame in frames)


@pytest.mark.parametrize(
    ("frames", "words"),
    [
        (in_backward("torch::autograd::InputBuffer::add(int)"), "gradient accumulation in backward"),
        (in_backward("torch::autograd::AccumulateGrad::apply(int)"), "a parameter's .grad"),
        (
            in_backward(
                "at::_ops::mm::call(int)", "torch::autograd::generated::LogSoftmaxBackward0::apply()"
            ),
            "backward of log_softmax, in mm",
        ),
        (in_backward("at::cuda::getNewWorkspace()"), "a BLAS workspace"),
        (native("c10d::Reducer::initialize_buckets(int)"), "DDP buckets"),
        (native("at::_ops::empty_memory_format::call()", "at::_ops::add_Tensor::call()"), "add"),
    ],
)
def test_native_stacks_in_plain_words(frames, words):
    origin = read_stack(as_stack(frames))
    assert origin.what.startswith(words)
    assert origin.line is None


@pytest.mark.parametrize(
    "library",
    [
        f"{TORCH}/nn/functional.py",
        r"C:\Python\Lib\site-packages\torch\nn\functional.py",
        "/opt/conda/lib/python3.10/contextlib.py",
        "/opt/conda/lib/python3.10/site-packages/einops/einops.py",
    ],
)
def test_the_line_is_the_users_also_from_another_machine(library):
    assert read_stack(as_stack(python(1, library) + python(7))).line == ("/jobs/train.py", 7)


def test_backward_is_linked_to_the_only_line_that_ran_its_operator(memory_command, tmp_path):
    allocator = Allocator()
    allocator.alloc(8, native("at::_ops::exp::call(int)") + python(4))
    allocator.alloc(MiB, in_backward("torch::autograd::generated::ExpBackward0::apply(int)"))
    (device,) = memory_command(write(tmp_path / "a.pickle", allocator)).document["devices"]
    largest = device["peak"]["holdings"][0]
    assert (largest["line"], largest["what"]) == (4, "backward of exp, probably of this line")


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_stack_pasted_from_the_viewer(memory_command, tmp_path, encoding, newline):
    lines = [
        "7 Addr: b7f00_0, Size: 2.0MiB (2097152 bytes) allocation, timestamp Mon Jan 5 2026 10:11:12",
        "??:0:at::_ops::add_Tensor::call(at::Tensor const&)",
        "DynamicLayer.cpp:0:at::functorch::dynamicLayerBack(int)",
        ":0:torch::autograd::InputBuffer::add(unsigned long)",
        "??:0:torch::autograd::Engine::thread_main(int)",
    ]
    path = tmp_path / "stack.txt"
    path.write_bytes(newline.join(lines).encode(encoding))
    (finding,) = memory_command(path).document["findings"]
    assert "2.0 MiB" in finding["message"]
    assert "gradient accumulation in backward" in finding["message"]
    assert "torch.func" in finding["message"]


def test_the_command_needs_no_torch(tmp_path):
    path = write(tmp_path / "a.pickle", training())
    program = "import sys; sys.modules['torch'] = None; from rankwise.cli import main; main()"
    arguments = ["memory", path, "--json", "-", "--html", tmp_path / "page.html"]
    ran = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, check=True)
    assert json.loads(ran.stdout)["devices"][0]["peak_bytes"] == 120 * MiB
