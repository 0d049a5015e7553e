import importlib
import importlib.machinery
import importlib.util
import sys
import types

import pytest
import torch

from rankwise._torch import patching
from rankwise.support.importing import when_imported


@pytest.fixture
def late_module(tmp_path, monkeypatch):
    (tmp_path / "late_module.py").write_text("value = 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield "late_module"
    sys.modules.pop("late_module", None)


def test_each_watch_acts_once_around_the_import(late_module):
    calls = []
    when_imported(late_module, lambda module: calls.append(module.value), before=lambda: calls.append(0))
    when_imported(late_module, lambda module: calls.append(module.value + 1))
    when_imported(late_module, calls.append).stop()
    assert importlib.util.find_spec(late_module).origin.endswith("late_module.py")
    assert calls == []
    module = importlib.import_module(late_module)
    assert calls == [0, 1, 2]
    assert type(module.__loader__) is type(module.__spec__.loader) is importlib.machinery.SourceFileLoader


def test_a_loaded_module_is_acted_on_at_once(late_module):
    module = importlib.import_module(late_module)
    calls = []
    when_imported(late_module, calls.append)
    assert calls == [module]


def test_a_missing_target_is_an_error_unless_it_is_optional():
    module = types.ModuleType("torch.somewhere")
    patching.replace(module, "_gone", lambda original: original, optional=True)
    assert not hasattr(module, "_gone")
    with pytest.raises(patching.TorchChangedError) as raised:
        patching.replace(module, "_gone", lambda original: original)
    assert f"torch {torch.__version__} has no torch.somewhere._gone" in str(raised.value)
    with pytest.raises(patching.TorchChangedError, match=r"ProcessGroup\._gone"):
        patching.wrap_method(torch.distributed.ProcessGroup, "_gone", lambda original: original)
    with pytest.raises(patching.TorchChangedError, match=r"module torch\.distributed\._gone"):
        patching.patch_on_import("torch.distributed._gone", print)
