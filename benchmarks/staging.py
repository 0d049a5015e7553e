"""Staging beside torch's `StateDictStager` and a plain copy: `python benchmarks/staging.py`.

With the argument `accelerator`, the state is on this machine's accelerator, and every copy is pinned.
"""

import ctypes
import gc
import statistics
import sys
import time

import torch
from torch.distributed.checkpoint._state_dict_stager import StateDictStager

from rankwise.staging import Stager

PINS = sys.argv[1:] == ["accelerator"]
ROUNDS = 3 if PINS else 21


def seconds(action):
    """The time includes freeing the result."""
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def medians(actions):
    """Rounds are interleaved, so that other work on the machine slows every contender alike."""
    for action in actions.values():
        action()
    rounds = [{name: seconds(action) for name, action in actions.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in actions}


def plain_copy(state):
    pairs = [(torch.empty(tensor.shape, pin_memory=PINS).fill_(0), tensor) for tensor in state.values()]

    def copy():
        for target, source in pairs:
            target.copy_(source, non_blocking=PINS)
        if PINS:
            torch.accelerator.synchronize()

    return copy


def repeated_calls(title, state):
    theirs, private, shared = StateDictStager(PINS), Stager(PINS), Stager(PINS, share_memory=True)
    times = medians(
        {
            "plain copy": plain_copy(state),
            "StateDictStager": lambda: theirs.stage(state),
            "Stager": lambda: private.stage(state),
            "Stager, shared": lambda: shared.stage(state),
        }
    )
    theirs.close()
    print(title)
    for name, taken in times.items():
        print(
            f"  {name:<18}{taken * 1000:7.1f} ms  {taken / times['plain copy']:5.2f}× the copy"
            f"  {times['StateDictStager'] / taken:5.2f}× as fast as StateDictStager"
        )


def first_call(make_stager, state, *, prepare):
    stager = make_stager()
    if prepare:
        stager.prepare(state)
    taken = seconds(lambda: stager.stage(state))
    stager.close()
    return taken


def first_calls(title, state):
    copy = plain_copy(state)
    contenders = {
        "StateDictStager": (lambda: StateDictStager(PINS), False),
        "Stager": (lambda: Stager(PINS), False),
        "Stager, prepared": (lambda: Stager(PINS), True),
        "Stager, shared, prepared": (lambda: Stager(PINS, share_memory=True), True),
    }
    print(title)
    for name, (make, prepare) in contenders.items():
        ratios = [first_call(make, state, prepare=prepare) / seconds(copy) for _ in range(5)]
        print(f"  {name:<26}{statistics.median(ratios):5.2f}× the copy")


def resident_bytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmRSS"))


def memory(title, state):
    size = sum(tensor.nbytes for tensor in state.values())
    print(title)
    for name, share_memory in (("Stager", False), ("Stager, shared", True)):
        before = resident_bytes()
        with Stager(PINS, share_memory) as stager:
            copies = [stager.stage(state), stager.stage(state)]
            each = (resident_bytes() - before) / len(copies)
            print(f"  {name:<18}{each / size:6.3f}× the bytes of the state")
            del copies


def main():
    device = torch.accelerator.current_accelerator() if PINS else "cpu"
    large = {f"tensor{index}": torch.ones(4096, 4096, device=device) for index in range(16)}
    small = {f"tensor{index}": torch.ones(32, 32, device=device) for index in range(20_000)}
    memory("Resident memory for each copy, 1 GiB", large)
    memory("Resident memory for each copy, 20,000 tensors of 4 KiB", small)
    repeated_calls("20,000 tensors of 4 KiB", small)
    repeated_calls("1 GiB in 16 tensors", large)
    first_calls("1 GiB, first call", large)


if __name__ == "__main__":
    main()
