"""Whose frame a path is, on this machine or another."""

import json
import os

import pytest
import torch

import rankwise
from rankwise.config.settings import load_project
from rankwise.records.finding import Finding, locate
from rankwise.records.ignoring import ignore_rules, ignored_codes, is_ignored, under_settings
from rankwise.support.errors import UsageError
from rankwise.support.frames import Owner, Route, owner_of, route_of

INSTALLED = "/opt/env/lib/python3.12/site-packages"


@pytest.mark.parametrize(
    ("path", "owner"),
    [
        (__file__, Owner.USER),
        ("train.py", Owner.USER),
        ("/jobs/torch/train.py", Owner.USER),
        ("/jobs/Lib/train.py", Owner.USER),
        ("/jobs/my-site-packages-tool/train.py", Owner.USER),
        (f"{INSTALLED}/torchvision/ops.py", Owner.LIBRARY),
        (f"{INSTALLED}/torch/testing/_internal/distributed/rpc_test.py", Owner.LIBRARY),
        ("/usr/lib/python3/dist-packages/six.py", Owner.LIBRARY),
        ("<string>", Owner.LIBRARY),
        (torch.__file__, Owner.MACHINERY),
        (rankwise.__file__, Owner.MACHINERY),
        (json.__file__, Owner.MACHINERY),
        (os.__file__, Owner.MACHINERY),
        (f"{INSTALLED}/torch/nn/functional.py", Owner.MACHINERY),
        ("../.venv/lib/python3.10/site-packages/_pytest/python.py", Owner.MACHINERY),
        ("/build/pytorch/torch/optim/adam.py", Owner.MACHINERY),
        ("/opt/conda/lib/python3.13t/threading.py", Owner.MACHINERY),
        (r"C:\Python\Lib\site-packages\torch\_ops.py", Owner.MACHINERY),
        (r"C:\Python\Lib\contextlib.py", Owner.MACHINERY),
    ],
)
def test_owners(path, owner):
    assert owner_of(path) is owner


def test_a_route_has_one_line_of_each_library_between_the_user_and_torch():
    paths = ["torch/_ops.py", "inner/ops.py", "inner/api.py", "outer/trainer.py"]
    stack = [*((f"{INSTALLED}/{path}", 1) for path in paths), ("train.py", 7), (f"{INSTALLED}/cli/run.py", 1)]
    assert route_of(stack) == Route(("train.py", 7), (stack[3], stack[1]))
    assert route_of(stack[:4]) == Route(stack[1])
    with under_settings(["Outer"], []):
        assert route_of(stack) == Route(stack[3], (stack[1],))
    assert route_of(stack).line == ("train.py", 7)


@pytest.mark.parametrize(
    ("rule", "is_off"),
    [
        ("non-dense", True),
        (" Non_Dense : Liger-Kernel ", True),
        ("non-dense:liger_kernel.ops", True),
        ("non-dense:liger", False),
        ("non-dense:liger_kernel.utils", False),
        ("deadlock:liger_kernel", False),
    ],
)
def test_a_rule_with_a_package(rule, is_off):
    route = Route(("train.py", 7), ((f"{INSTALLED}/liger_kernel/ops/jsd.py", 1),))
    with rankwise.ignore(rule):
        assert is_ignored(Finding(code="non-dense", message="", locations=locate(route))) == is_off


@pytest.mark.parametrize(
    ("rule", "says"),
    [
        ("non-dense:", "is not the name of a package"),
        ("non-dense:src/mylib", "is not the name of a package"),
        ("mylib:non-dense", "unknown finding code 'mylib'"),
    ],
)
def test_a_rule_that_could_never_apply_is_refused(rule, says):
    with pytest.raises(UsageError, match=says):
        ignore_rules([rule])


def test_torch_cannot_be_ones_own_package(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.rankwise]\npackages = ["mylib", "torch.nn"]')
    with pytest.raises(UsageError, match=r"pyproject.toml.*torch.nn runs your code"):
        load_project(tmp_path)


def test_settings_replace_inherited_settings_and_keep_blocks():
    with under_settings([], ["deadlock"]), rankwise.ignore("non-dense"):
        with under_settings([], ["host-race"]):
            assert ignored_codes() == {"host-race", "non-dense"}
        assert ignored_codes() == {"deadlock", "non-dense"}
