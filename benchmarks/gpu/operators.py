"""How torch's OpInfo operators behave on a real GPU, and where the virtual device predicts otherwise.

    python benchmarks/gpu/operators.py record cuda real.jsonl [--jobs N] [NAME...]
    python benchmarks/gpu/operators.py record virtual-cuda virtual.jsonl [--jobs N] [NAME...]
    python benchmarks/gpu/operators.py compare real.jsonl virtual.jsonl

For each sample it records whether the call and its backward make the host wait, the dtypes and strides of the
results, and for each tensor argument whether the call is refused when that one is left on the host.
"""

import argparse
import collections
import itertools
import json
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SAMPLES = 10
MOST_HOST_ARGUMENTS = 5
BUSY_CYCLES = (4_000_000, 60_000_000)
"""A wait that the trace does not report must outlast both, or it was only a slow call."""


def all_operators(names):
    from torch.testing._internal.common_methods_invocations import op_db

    return [op for op in op_db if not names or op.name in names]


class RealDevice:
    def __init__(self):
        import torch
        import torch.cuda._gpu_trace as trace

        torch.cuda.init()
        self.waits = 0
        trace.register_callback_for_stream_synchronization(self._count)
        trace.register_callback_for_event_synchronization(self._count)
        trace.register_callback_for_device_synchronization(self._count)
        torch._C._activate_gpu_trace()

    def _count(self, *_):
        self.waits += 1

    def wait_of(self, prepare):
        """`torch` if torch itself waits, `library` if something beneath it does, and otherwise `none`."""
        import torch

        call = prepare()
        before = self.waits
        call()
        if self.waits > before:
            return "torch"
        for cycles in BUSY_CYCLES:
            call = prepare()
            torch.cuda._sleep(cycles)
            busy = torch.cuda.current_stream().record_event()
            call()
            if not busy.query():
                return "none"
        return "library"


class VirtualDevice:
    def __init__(self):
        import rankwise.virtual

        rankwise.virtual.install(devices=1, as_cuda=True)

    def wait_of(self, prepare):
        """Reading a copy that began before the call is a race, unless the call waited."""
        import torch

        call = prepare()
        copy = torch.ones(1, device="cuda").to("cpu", non_blocking=True)
        call()
        with warnings.catch_warnings(record=True) as races:
            warnings.simplefilter("always")
            copy.item()
        torch.cuda.synchronize()
        return "none" if races else "torch"


def moved(value):
    import torch

    if isinstance(value, str | torch.device) and str(value) == "cpu":
        return "cuda"
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided:
        return value.detach().to("cuda").requires_grad_(value.requires_grad)
    whole = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage()).to("cuda")
    copy = whole.as_strided(value.shape, value.stride(), value.storage_offset())
    return copy.detach().requires_grad_(value.requires_grad)


def described(value):
    import torch

    if not isinstance(value, torch.Tensor):
        return str(value)[:30] if isinstance(value, int | float | str | torch.dtype | None) else "..."
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"


def layout_of(value):
    """Strides of a dimension with one element or none say nothing."""
    import torch

    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return None
    strides = [stride for stride, size in zip(value.stride(), value.shape, strict=True) if size > 1]
    return [value.device.type, described(value), strides if value.numel() else []]


def observe(subject, op, sample):
    import torch
    from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

    leaves, shape = tree_flatten(((sample.input, *sample.args), sample.kwargs))

    def forward(on_host=None):
        placed = [leaf if index == on_host else moved(leaf) for index, leaf in enumerate(leaves)]
        arguments, keywords = tree_unflatten(placed, shape)
        return lambda: tree_leaves(op(*arguments, **keywords))

    def backward():
        outputs = [output for output in forward()() if getattr(output, "requires_grad", False)]
        weights = [torch.ones_like(output) for output in outputs]
        return lambda: torch.autograd.backward(outputs, weights)

    def attempt(action):
        try:
            return action()
        except Exception as error:
            torch.cuda.synchronize()  # An error that has spoilt the context ends the process.
            return f"raises {str(error)[:100]}"

    def with_one_on_host(index):
        forward(index)()
        torch.cuda.synchronize()
        return "takes"

    seen = {"results": attempt(lambda: [layout_of(result) for result in forward()()])}
    if isinstance(seen["results"], list):
        seen["forward"] = attempt(lambda: subject.wait_of(forward))
        tensors = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        if any(leaves[index].requires_grad for index in tensors):
            seen["backward"] = attempt(lambda: subject.wait_of(backward))
        for index in tensors[:MOST_HOST_ARGUMENTS] if len(tensors) > 1 else ():
            seen[f"host {index}"] = attempt(lambda index=index: with_one_on_host(index))
    call = ", ".join([*map(described, leaves), *sample.kwargs])
    return {"operator": op.full_name, "call": call, **seen}


def record_share(device, path, first, step, names):
    """Before each operator it says which is next, so that one which ends the process can be passed over."""
    import torch

    operators = all_operators(names)
    subject = RealDevice() if device == "cuda" else VirtualDevice()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with open(path, "a", buffering=1) as lines:
        for position in range(first, len(operators), step):
            op = operators[position]
            print(position, op.full_name, flush=True)
            both = op.supported_dtypes("cpu") & op.supported_dtypes("cuda")
            for dtype in [dtype for dtype in (torch.float32, torch.int64, torch.complex64) if dtype in both][
                :1
            ]:
                torch.manual_seed(0)
                has_gradients = op.supports_autograd and dtype != torch.int64
                samples = list(itertools.islice(op.sample_inputs("cpu", dtype, has_gradients), 20 * SAMPLES))
                for sample in samples[:: max(1, len(samples) // SAMPLES)]:
                    lines.write(json.dumps(observe(subject, op, sample)) + "\n")


def record(device, path, jobs, names):
    def share(first):
        while True:
            command = [sys.executable, __file__, "share", device, path, str(first), str(jobs), *names]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            if done.returncode == 0:
                return
            if not done.stdout:
                sys.exit(done.stderr)
            position, name = done.stdout.splitlines()[-1].split()
            print(f"{name} ended the process with status {done.returncode}: {done.stderr[-300:]}", flush=True)
            first = int(position) + jobs

    Path(path).write_text("")
    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(share, range(jobs)))


def samples_in(path):
    samples = {}
    for line in Path(path).read_text().splitlines():
        sample = json.loads(line)
        samples.setdefault((sample.pop("operator"), sample.pop("call")), sample)
    return samples


def differences(real, virtual):
    """For each subject that both could try, None if they agree, or else how they differ."""
    if isinstance(real["results"], str) or isinstance(virtual["results"], str):
        runs = [isinstance(sample["results"], list) for sample in (real, virtual)]
        yield "runs", None if runs[0] == runs[1] else f"only {'the GPU' if runs[0] else 'the virtual device'}"
        return
    yield "runs", None
    yield "results", None if real["results"] == virtual["results"] else "another dtype, shape or layout"
    for key in real.keys() & virtual.keys() - {"results"}:
        there, here = real[key].split()[0], virtual[key].split()[0]
        if key.startswith("host"):
            yield "host tensors", None if there == here else f"the GPU {there}"
        elif "raises" not in (there, here):
            agree = (there == "none") == (here == "none")
            yield f"waits in {key}", None if agree else f"{there} on the GPU"


def compare(real_path, virtual_path):
    real, virtual = samples_in(real_path), samples_in(virtual_path)
    tried = collections.defaultdict(set)
    differing = collections.defaultdict(lambda: collections.defaultdict(set))
    for operator, call in real.keys() & virtual.keys():
        for subject, how in differences(real[operator, call], virtual[operator, call]):
            tried[subject].add(operator)
            if how is not None:
                differing[subject][how].add(operator)
    for subject, operators in sorted(tried.items()):
        agreeing = operators.difference(*differing[subject].values())
        print(f"{subject}: {len(agreeing)} of {len(operators)} operators agree")
        for how, names in sorted(differing[subject].items()):
            print(f"  {how}: {' '.join(sorted(names))}")


def main():
    if sys.argv[1:2] == ["share"]:
        device, path, first, step, *names = sys.argv[2:]
        record_share(device, path, int(first), int(step), names)
        return
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("first", metavar="DEVICE or FILE")
    parser.add_argument("file")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_intermixed_args()
    if options.action == "record":
        record(options.first, options.file, options.jobs, options.names)
    else:
        compare(options.first, options.file)


if __name__ == "__main__":
    main()
