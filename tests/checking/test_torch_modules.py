"""A frame is recognised by the name of its module, which would silently stop working if torch moved it."""

import importlib.util
from pathlib import Path

import pytest

from rankwise.sanitize.guesses.subjects import _PASSES_ARGUMENTS_ON
from rankwise.support.frames import _TORCH_TESTS
from rankwise.virtual.responsibility import _THREADED_GROUP


@pytest.mark.parametrize("module", [_PASSES_ARGUMENTS_ON, _TORCH_TESTS, _THREADED_GROUP])
def test_torch_still_has_the_modules_that_frames_are_known_by(module):
    installed_in = Path(importlib.util.find_spec("torch").origin).parents[1]
    path = installed_in.joinpath(*module.split("."))
    assert path.is_dir() or path.with_suffix(".py").is_file()
