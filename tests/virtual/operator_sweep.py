"""Compares torch's OpInfo operators on the virtual device with the CPU, bit for bit.

`python -m tests.virtual.operator_sweep [NAME...]` runs them all; test_operators.py runs a seeded part.
"""

import itertools
import sys
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

DEVICE = "virtual:1"
DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.int64)
# Their results hold whatever was in memory.
UNINITIALISED = ("empty", "new_empty")


def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    return [op for op in op_db if not op.name.startswith(UNINITIALISED)]


def moved(value, device):
    """A copy with the same strides and offset."""
    if isinstance(value, str | torch.device) and str(value) == "cpu":
        return device
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided:
        return value.detach().to(device, copy=True).requires_grad_(value.requires_grad)
    whole = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage()).to(device, copy=True)
    copy = whole.as_strided(value.shape, value.stride(), value.storage_offset())
    return copy.detach().requires_grad_(value.requires_grad)


def evaluate(op, sample, device, with_gradients):
    inputs = (sample.input, *sample.args), sample.kwargs
    arguments, keywords = tree_map(lambda value: moved(value, device), inputs)
    if op.name == "tensor_split":  # Its indices must be on the host, as on CUDA.
        arguments = (arguments[0], *sample.args)
    results = tree_leaves(op(*arguments, **keywords))
    if not with_gradients:
        return results
    outputs, leaves = (
        [value for value in values if getattr(value, "requires_grad", False)]
        for values in (results, tree_leaves((arguments, keywords)))
    )
    seeded = torch.Generator().manual_seed(0)
    outputs = [output.to_dense() for output in outputs]
    weights = [torch.randn(out.shape, dtype=out.dtype, generator=seeded).to(out.device) for out in outputs]
    return torch.autograd.grad(outputs, leaves, weights, allow_unused=True)


def bits(value):
    if not isinstance(value, torch.Tensor):
        return repr(value)
    dense = value.detach().cpu().to_dense().resolve_conj().resolve_neg()
    packed = torch.empty(dense.numel(), dtype=dense.dtype).copy_(dense.flatten())
    return value.dtype, value.shape, value.layout, packed.view(torch.uint8).numpy().tobytes()


def draws_random_numbers(op, sample):
    """OpInfo seeds most such operators itself and restores the state, so the operators are watched."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watch(TorchDispatchMode):
        has_drawn = False

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            before = torch.get_rng_state()
            result = func(*args, **(kwargs or {}))
            self.has_drawn |= not torch.equal(before, torch.get_rng_state())
            return result

    with Watch() as watch:
        evaluate(op, sample, "cpu", with_gradients=False)
    return watch.has_drawn


def compare(op, dtype, *, samples, with_gradients=False):
    """`equal`, `random`, what went wrong, or None if the CPU could run no sample."""
    supported = op.supported_backward_dtypes("cpu") if with_gradients else op.supported_dtypes("cpu")
    if dtype not in supported or (with_gradients and not op.supports_autograd):
        return None
    torch.manual_seed(0)
    verdict = None
    for sample in itertools.islice(op.sample_inputs("cpu", dtype, requires_grad=with_gradients), samples):
        try:
            expected = evaluate(op, sample, "cpu", with_gradients)
        except Exception:
            continue
        try:
            actual = evaluate(op, sample, DEVICE, with_gradients)
        except Exception as error:
            return f"{type(error).__name__}: {str(error)[:150]}"
        if list(map(bits, actual)) != list(map(bits, expected)):
            return "random" if draws_random_numbers(op, sample) else "differs"
        verdict = "equal"
    return verdict


def sweep(chosen, samples):
    """For each of the five comparisons, each operator's verdict."""
    columns = [(dtype, False) for dtype in DTYPES] + [(torch.float32, True)]
    results = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for dtype, with_gradients in columns:
            verdicts = {
                op.full_name: compare(op, dtype, samples=samples, with_gradients=with_gradients)
                for op in chosen
            }
            title = f"{dtype} gradients" if with_gradients else str(dtype)
            results[title] = {
                name: found for name, found in verdicts.items() if found not in (None, "random")
            }
    return results


def main(names):
    import rankwise.virtual

    chosen = [op for op in operators() if not names or op.name in names]
    rankwise.virtual.install()
    torch.set_num_threads(1)
    shares = []
    for title, verdicts in sweep(chosen, samples=20).items():
        exceptions = {name: found for name, found in verdicts.items() if found != "equal"}
        print(f"{title}: {len(verdicts) - len(exceptions)} of {len(verdicts)} equal")
        print(*(f"  {name}: {found}\n" for name, found in exceptions.items()), sep="", end="")
        shares += [1 - len(exceptions) / len(verdicts)] if verdicts else []
    return int(not shares or min(shares) < 0.99)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
