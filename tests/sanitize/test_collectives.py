"""What the sanitizer knows of torch's calls, against the installed torch."""

import pytest
import torch.distributed as dist

from rankwise._torch.comm.hooks import starting_methods
from rankwise._torch.comm.operators import operators
from rankwise._torch.patching import TorchChangedError
from rankwise.sanitize.collectives import BLOCKING_TRANSFER_FUNCTIONS, COLLECTIVES, PICKLING_FUNCTIONS


def test_the_table_has_every_operator_and_names_real_functions():
    assert {operator.name for operator in operators()} <= COLLECTIVES.keys()
    assert vars(dist).keys() >= PICKLING_FUNCTIONS | BLOCKING_TRANSFER_FUNCTIONS


def test_every_number_and_list_after_the_group_is_in_the_key():
    for operator in operators():
        arguments = list(enumerate(operator.overload._schema.arguments))[operator.group_at + 1 :]
        left_out = {
            a.name for at, a in arguments if at < operator.numbers_from and at not in operator.others_at
        }
        assert left_out <= {"reduce_op", "sparse_indices"}, operator.name


def test_the_methods_that_start_work_are_those_that_return_it():
    names = [name for name in vars(dist.ProcessGroup) if not name.startswith("__")]
    returning = {name for name in names if "Work\n" in (getattr(dist.ProcessGroup, name).__doc__ or "")}
    # The first ends a batch of calls, and the second changes a group's members. Neither runs an operator.
    assert set(starting_methods()) == returning - {"_end_coalescing", "reconfigure"}


def test_reductions_that_share_a_hash_are_an_error(monkeypatch):
    monkeypatch.setattr(dist.ReduceOp, "__hash__", lambda self: 0)
    with pytest.raises(TorchChangedError, match="hash of ReduceOp"):
        operators()


def test_a_missing_method_is_an_error(monkeypatch):
    monkeypatch.delattr(dist.ProcessGroup, "allreduce")
    with pytest.raises(TorchChangedError, match=r"ProcessGroup\.allreduce"):
        starting_methods()
