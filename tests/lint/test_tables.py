"""The linter never imports torch, so what it believes about torch is checked here."""

import inspect
import pkgutil
import warnings

import pytest
import torch

from rankwise.devices import cuda_api
from rankwise.lint.rules.hidden_tests import TORCH_WRAPPERS
from tests.support import IS_OLD_TORCH


def test_every_name_exists_in_torch_cuda():
    names = [*cuda_api.DEVICE_MODULE, *cuda_api.RENAMED, *cuda_api.ADVICE, *cuda_api.SUBMODULES]
    assert [name for name in names if not hasattr(torch.cuda, name)] == []


def test_another_accelerator_has_the_device_modules_names():
    assert [name for name in cuda_api.DEVICE_MODULE if not hasattr(torch.xpu, name)] == []


@pytest.mark.parametrize("name", cuda_api.ACCELERATOR)
def test_the_generic_function_takes_as_many_arguments(name):
    old = inspect.signature(getattr(torch.cuda, name)).parameters.values()
    new = inspect.signature(getattr(torch.accelerator, cuda_api.ACCELERATOR[name].name)).parameters.values()
    assert [each.default for each in old] == [each.default for each in new]


@pytest.mark.parametrize("name", cuda_api.LEGACY_DTYPES)
def test_the_dtype_of_a_legacy_tensor_type(name):
    assert getattr(torch.cuda, name).dtype is getattr(torch, cuda_api.LEGACY_DTYPES[name])


def test_top_level_names():
    assert all(getattr(torch, name) is getattr(torch.cuda, name) for name in cuda_api.TOP_LEVEL)
    assert all(isinstance(getattr(torch, name), type) for name in cuda_api.ANNOTATIONS)
    assert all(hasattr(torch.accelerator, name) for name in cuda_api.DEPRECATED_ACCELERATOR.values())


@pytest.mark.parametrize("name", TORCH_WRAPPERS)
def test_the_decorator_turns_a_class_into_a_function(name):
    if IS_OLD_TORCH and name.endswith("_BUGGY"):
        pytest.skip("this torch lacks the decorator")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        decorator = pkgutil.resolve_name(name)
        if TORCH_WRAPPERS[name]:
            parameters = inspect.signature(decorator).parameters.values()
            required = [each for each in parameters if each.default is each.empty and "args" not in each.name]
            decorator = decorator(*["nccl" if each.name == "backend" else 2 for each in required])
        assert inspect.isfunction(decorator(type("TestIt", (), {})))
