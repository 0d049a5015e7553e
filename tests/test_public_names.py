"""What is public must work in every later release. Add a name here only on purpose, and remove none."""

import functools
import importlib
import importlib.metadata
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import rankwise
from rankwise.cli import rankwise as command_group
from rankwise.config.settings import Settings

NAMES = {
    "rankwise": "Finding FindingError World ignore memory spawn staging virtual",
    "rankwise.memory": "Budget FindingError FsdpBudget Tracker Usage current fsdp_budget track",
    "rankwise.staging": "PinError Stager StagingError is_pinned pin unpin",
    "rankwise.virtual": "install",
}

SIGNATURES = {
    "FindingError": "(finding, *others)",
    "World": "(rank, size, device, backend, tmp_path)",
    "World.mesh": "(self, *shape, mesh_dim_names=None, **named)",
    "ignore": "(*codes)",
    "spawn": "(fn, *args, ranks=2, device='auto')",
    "memory.Budget": "(terms, at_end=False, tolerance=0, waste=None)",
    "memory.FsdpBudget": "(phases)",
    "memory.Tracker": "(budget=None, device=None, phases=None, warm_up=False, code=None)",
    "memory.Tracker.phase": "(self, name, budget=None, *, at_end=False)",
    "memory.Tracker.step": "(self)",
    "memory.Usage": "(device, peak_bytes, peak_active_bytes, final_bytes, final_active_bytes, holdings)",
    "memory.current": "()",
    "memory.fsdp_budget": (
        "(model, world_size, *, reshard_after_forward=True, offload=False, optimizer='adam', foreach=None, "
        "optimizer_in_backward=False, mixed_precision=None, blocks=None, activations=0, slack='18MB')"
    ),
    "memory.track": "(budget=None, *, device=None, phases=None, warm_up=False)",
    "staging.Stager": "(pin_memory=None, share_memory=False, *, max_in_flight=2, timeout=600.0)",
    "staging.Stager.prepare": "(self, state_dict, *, copies=1)",
    "staging.Stager.stage": "(self, state_dict)",
    "staging.Stager.close": "(self)",
    "staging.is_pinned": "(tensor)",
    "staging.pin": "(tensor)",
    "staging.unpin": "(tensor)",
    "virtual.install": "(devices=2, memory='16GiB', *, check=True, as_cuda=False, fuse=True)",
}

ATTRIBUTES = {
    "Finding": "code severity message hint details ranks locations responsible",
    "memory.Budget": "bytes later_bytes",
    "memory.FsdpBudget": "peak_bytes",
    "memory.Tracker": "peak_bytes peak_active_bytes usage phases findings",
    "memory.Usage": "kinds",
}

LISTING = "--issue --match --device --torch --flaky --expires --dry-run --ledger --known-failures"
OPTIONS = {
    "compare": (
        "-n --device --reference-ranks --reference-device --reference-args --steps --same-weights "
        "--no-dropout --save --reference -m --module --timeout --ignore --record --strict"
    ),
    "doctor": "--device -n --against --timeout",
    "dry-run": (
        "-n --memory --allocator --ranks --steps --per-machine --allowance --html -m --module --device "
        "--timeout --sanitize --no-sanitize --ignore --record --track-memory --strict"
    ),
    "exec": (
        "--device --timeout --sanitize --no-sanitize --ignore --record --track-memory --strict -m --module "
        "--events"
    ),
    "explain": "",
    "known add": f"--test {LISTING}",
    "known import": f"--run {LISTING}",
    "known list": "--ledger --known-failures",
    "known prune": "--unmatched --expired --device --dry-run --ledger --known-failures",
    "lint": (
        "--fix --diff --unsafe-fixes --no-unsafe-fixes --select --ignore --device --device-import "
        "--min-torch --output-format"
    ),
    "memory": "--html --top --max-size",
    "report": "-o --html --output --markdown --base --ledger --known-failures --device",
    "reproduce": "--device -n --ranks --repeat",
    "run": (
        "-n --nproc-per-node --nproc_per_node --device -m --module --timeout --sanitize --no-sanitize "
        "--ignore --record --nnodes --rdzv-endpoint --rdzv_endpoint --rdzv-backend --rdzv_backend --rdzv-id "
        "--rdzv_id --rdzv-conf --rdzv_conf --node-rank --node_rank --master-addr --master_addr --master-port "
        "--master_port --local-addr --local_addr --max-restarts --max_restarts --standalone "
        "--track-memory --strict"
    ),
    "triage": (
        "--base --ledger --known-failures --device --torch --repeats --allow-vanished --strict --issues "
        "--markdown -v --verbose"
    ),
    "verify": "--base --device --repeat",
}

SETTINGS = (
    "device timeout reuse sanitize strict ignore packages warm_start virtual_devices virtual_memory "
    "virtual_fusion "
    "virtual_xpu_float64 vendors known_failures lint"
)


def public(dotted_name):
    return functools.reduce(getattr, dotted_name.split("."), rankwise)


def options_by_command():
    options = {}
    for name in command_group.list_commands(None):
        command = command_group.get_command(None, name)
        for leaf_name, leaf in getattr(command, "commands", {"": command}).items():
            spellings = {text for option in leaf.params for text in [*option.opts, *option.secondary_opts]}
            options[f"{name} {leaf_name}".strip()] = spellings
    return options


@pytest.mark.parametrize("name", NAMES)
def test_python_names(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == NAMES[name].split()
    assert all(getattr(module, exported) for exported in module.__all__)
    assert set(module.__all__) <= set(dir(module))


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    parameters = inspect.signature(public(name)).parameters.values()
    untyped = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    assert str(untyped) == SIGNATURES[name]


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_attributes(name):
    assert set(ATTRIBUTES[name].split()) <= set(dir(public(name)))


def test_the_reference_lists_every_name():
    reference = Path(__file__).parents[1].joinpath("docs/api.md").read_text()
    for name in " ".join(NAMES.values()).split():
        assert f"`{name}`" in reference or f"`{name}(" in reference or f"`rankwise.{name}`" in reference


def test_the_reference_lists_every_command_and_setting():
    reference = Path(__file__).parents[1].joinpath("docs/api.md").read_text()
    for name in [*command_group.list_commands(None), *Settings.__struct_fields__]:
        assert f"`{name.replace('_', '-')}`" in reference


def test_dir_shows_what_is_public_and_no_more():
    assert [name for name in dir(rankwise) if not name.startswith("__")] == NAMES["rankwise"].split()
    assert all(hasattr(rankwise, name) for name in dir(rankwise))
    assert "__version__" in dir(rankwise)
    assert rankwise.__version__ == importlib.metadata.version("rankwise")


def test_there_is_one_finding_error():
    assert rankwise.FindingError is rankwise.memory.FindingError
    assert issubclass(rankwise.FindingError, RuntimeError)


def test_importing_the_package_loads_nothing_else():
    folder = str(Path(rankwise.__file__).parents[1])
    program = (
        f"import sys; sys.path.insert(0, {folder!r}); before = set(sys.modules); "
        "import rankwise; dir(rankwise); print(*set(sys.modules) - before)"
    )
    assert subprocess.check_output([sys.executable, "-S", "-c", program], text=True).split() == ["rankwise"]


def test_commands_keep_their_options():
    present = options_by_command()
    for command, options in OPTIONS.items():
        assert set(options.split()) <= present[command], command


def test_every_command_takes_json():
    names = command_group.list_commands(None)
    expected = "compare doctor dry-run exec explain known lint memory report reproduce run triage verify"
    assert " ".join(names) == expected
    for command, options in options_by_command().items():
        assert "--json" in options, command


def test_pytest_keeps_its_options_and_markers(pytestconfig):
    for option in ("device", "ranks", "strict", "json", "record", "html"):
        assert pytestconfig.getoption(f"--rankwise-{option}", "absent") != "absent"
    markers = {line.partition("(")[0] for line in pytestconfig.getini("markers")}
    assert {"ranks", "same_as", "memory_budget", "known_failure"} <= markers


def test_settings_keep_their_keys():
    assert set(SETTINGS.split()) <= set(dir(Settings()))
