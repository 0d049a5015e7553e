"""What is public must work in every later release. Add a name here only on purpose, and remove none."""

import importlib

import pytest

from rankwise.cli import rankwise as command_group

PUBLIC = {
    "rankwise": "World ignore memory spawn staging virtual",
    "rankwise.memory": "Budget FindingError FsdpBudget Tracker Usage current fsdp_budget track",
    "rankwise.staging": "PinError Stager StagingError is_pinned pin unpin",
    "rankwise.virtual": "install",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_python_names(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == PUBLIC[name].split()
    assert all(getattr(module, exported) for exported in module.__all__)


def test_every_command_takes_json():
    names = command_group.list_commands(None)
    assert " ".join(names) == "doctor explain known lint memory report reproduce run triage verify"
    for command in (command_group.get_command(None, name) for name in names):
        for leaf in getattr(command, "commands", {"": command}).values():
            assert any("--json" in parameter.opts for parameter in leaf.params), leaf.name
