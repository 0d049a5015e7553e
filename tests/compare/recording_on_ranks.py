"""Records many programs in one set of real ranks, so that each comparison takes milliseconds."""

import torch

from rankwise.compare.analysis.noise import measure_noise
from rankwise.compare.analysis.verdict import compare
from rankwise.compare.capture.observer import Observer, weights_of
from rankwise.compare.recording import REPEATS, RunConditions
from rankwise.compare.reference import Reference
from tests.support import run_on_ranks


def _record(world, programs, conditions, seeds, weights):
    torch.set_num_threads(1)  # A lone rank gets every core, and its threads spin on a busy machine.
    recordings = []
    for program, known in zip(programs, weights, strict=True):
        for seed in seeds:
            torch.manual_seed(world.rank)
            observer = Observer(world.rank, conditions, jitter_seed=seed, weights=known)
            with observer.observing():
                program(world)
            recordings.append(observer.finish())
    return recordings


def _on_ranks(programs, conditions, seeds, weights, ranks, device):
    ran = run_on_ranks(
        _record, programs, conditions, seeds, weights, ranks=ranks, device=device, sanitize=False, timeout=280
    )
    assert not ran.verdict.failed, ran
    return [list(recordings) for recordings in zip(*ran.values, strict=True)]


def references_for(programs, *, ranks=1, device="cpu", **conditions):
    conditions, seeds = RunConditions(**conditions), [None, *range(REPEATS)]
    runs = _on_ranks(programs, conditions, seeds, [{}] * len(programs), ranks, device)
    references = []
    for start in range(0, len(runs), len(seeds)):
        first, *repeats = runs[start : start + len(seeds)]
        noise = list(measure_noise(first, repeats).items())
        references.append(Reference(device=device, conditions=conditions, recordings=first, noise=noise))
    return references


def compare_all(programs, references, *, ranks=2, device="cpu"):
    weights = [weights_of(reference.recordings) for reference in references]
    runs = _on_ranks(programs, references[0].conditions, [None], weights, ranks, device)
    return [compare(reference, run, device) for reference, run in zip(references, runs, strict=True)]
