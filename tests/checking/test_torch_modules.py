"""Some frames and errors are known by their module's name, which would silently fail if torch moved it."""

import importlib.util
from pathlib import Path

import pytest

from rankwise.support.compiler_errors import _COMPILER_ERRORS
from rankwise.support.frames import _TORCH_TESTS
from rankwise.virtual.responsibility import _THREADED_GROUP


@pytest.mark.parametrize("module", [_COMPILER_ERRORS, _TORCH_TESTS, _THREADED_GROUP])
def test_torch_still_has_the_modules_that_are_known_by_name(module):
    installed_in = Path(importlib.util.find_spec("torch").origin).parents[1]
    path = installed_in.joinpath(*module.split("."))
    assert path.is_dir() or path.with_suffix(".py").is_file()
