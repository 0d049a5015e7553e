import importlib
import os
import threading

import pytest
import torch
import torch.distributed as dist

import rankwise


def summed(world, start):
    total = torch.tensor([start + world.rank], device=world.device)
    dist.all_reduce(total)
    return total


def test_returns_each_ranks_result_in_order():
    assert rankwise.spawn(dist.get_rank, ranks=3, device="cpu") == [0, 1, 2]


def test_a_function_with_room_for_it_gets_the_world():
    assert [total.item() for total in rankwise.spawn(summed, 10, device="cpu")] == [21, 21]


def test_a_function_without_room_gets_only_its_arguments():
    assert rankwise.spawn(lambda x, y=5: (x, y), 1, ranks=1, device="cpu") == [(1, 5)]


def test_ranks_see_the_callers_present_surroundings(monkeypatch, tmp_path):
    rankwise.spawn(os.getcwd, device="cpu")
    monkeypatch.setenv("FLAVOUR", "plum")
    monkeypatch.chdir(tmp_path)
    seen = rankwise.spawn(lambda: (os.environ["FLAVOUR"], os.getcwd(), os.environ["RANK"]), device="cpu")
    assert seen == [("plum", str(tmp_path), "0"), ("plum", str(tmp_path), "1")]


def test_a_local_function_may_use_torchs_special_modules():
    def program():
        return torch.ops.aten.add(torch.ones(()), 2).item(), torch.backends.cudnn.benchmark

    assert rankwise.spawn(program, ranks=1, device="cpu") == [(3, False)]


def test_large_results_arrive_whole():
    results = rankwise.spawn(lambda world: torch.full((2_000_000,), world.rank), device="cpu")
    assert [int(result.sum()) for result in results] == [0, 2_000_000]


def test_a_failure_names_the_rank_and_the_line():
    def fail(world):
        if world.rank == 1:
            raise KeyError("lost")
        dist.barrier()

    with pytest.raises(RuntimeError, match=r"(?s)rank 1 failed: KeyError: 'lost'.*raise KeyError"):
        rankwise.spawn(fail, device="cpu")


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        ((print,), {"ranks": 0}, "from 1 up"),
        ((print,), {"ranks": 100_000}, "past the limit of 256"),
        ((print,), {"device": "cdua"}, "did you mean 'cuda'"),
        ((print, threading.Lock()), {"device": "cpu"}, "cannot be sent"),
        ((3,), {"device": "cpu"}, "needs a function"),
    ],
)
def test_bad_arguments_are_refused(arguments, options, cause):
    with pytest.raises(ValueError, match=cause):
        rankwise.spawn(*arguments, **options)


def test_a_module_that_spawns_on_import_is_refused_and_does_not_recurse(monkeypatch, tmp_path):
    (tmp_path / "eager.py").write_text(
        "import rankwise\ndef f(): pass\nrankwise.spawn(f, ranks=1, device='cpu')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RuntimeError, match="must not call spawn on import"):
        importlib.import_module("eager")
