"""`rankwise run` takes torchrun's flags and variables with torchrun's meaning."""

import json
import socket
import sys

import click
import pytest

from rankwise.cli.commands.run import command
from rankwise.cli.torchrun_options import read_flags
from rankwise.support.errors import UsageError
from tests.support import outside_environment, run_command


def parse(*arguments):
    return command.make_context("run", [*arguments, "train.py"]).params


def test_every_flag_and_variable_of_torchruns_parser_is_known():
    from torch.distributed import argparse_util
    from torch.distributed.run import get_args_parser

    ours = {spelling: option for option in command.params for spelling in option.opts}
    actions = [
        action for action in get_args_parser()._actions if action.option_strings[:1] not in ([], ["-h"])
    ]
    assert len(actions) > 20
    for action in actions:
        has_variable = isinstance(action, argparse_util.env | argparse_util.check_env)
        for spelling in action.option_strings:
            assert ours[spelling].is_flag == (action.nargs == 0), spelling
            assert ours[spelling].envvar == (f"PET_{action.dest.upper()}" if has_variable else None), spelling


def test_a_flag_may_be_shortened_and_overrules_its_variable(monkeypatch):
    monkeypatch.setenv("PET_NPROC_PER_NODE", "8")
    monkeypatch.setenv("PET_NNODES", "2")
    monkeypatch.setenv("PET_MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("PET_NODE_RANK", "1")
    given = parse("--nproc=3", "--master_p", "1234")
    _, rendezvous = read_flags(given)
    assert given["nproc_per_node"] == "3"
    assert (rendezvous.most, rendezvous.port, rendezvous.options["rank"]) == (2, 1234, 1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--rdzv=x"], "could be --rdzv-endpoint or"),
        (["--numa-binding=node"], "--numa-binding is not supported"),
        (["--event-log-handler=console"], "--event-log-handler is not supported"),
        (["--print-completion=zsh"], "--print-completion is not supported"),
        (["--local-ranks-filter=a"], "--local-ranks-filter"),
        (["--signals-to-handle=SIGNONE"], "SIGNONE"),
        (["--no-python", "-m"], "cannot be used together"),
        (["--no-such-flag"], "no-such-flag"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(arguments, cause):
    with pytest.raises((UsageError, click.UsageError), match=cause):
        read_flags(parse(*arguments))


SCRIPT = """
import json, os, sys, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
names = "ROLE_NAME TORCHELASTIC_RUN_ID MASTER_PORT TORCHELASTIC_MAX_RESTARTS TORCHELASTIC_RESTART_COUNT RANK"
print("seen", *(os.environ[name] for name in names.split()))
print("other", os.path.basename(os.environ["TORCHELASTIC_ERROR_FILE"]))
dist.barrier()
assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1" or dist.get_rank() == 0
"""


def test_a_launch_line_of_a_real_trainer(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = (
        f"--role trainer --tee 1 --local-ranks-filter 0 --log-dir logs --rdzv_id job7 --master-port {port}"
    )
    done = run_command(
        *f"run --device cpu --json out.json {flags} --duplicate-stdout-filters seen train.py".split(),
        cwd=tmp_path,
        env={**outside_environment(), "PET_MAX_RESTARTS": "2"},
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-2:] == [
        f"[rank 0] seen trainer job7 {port} 2 1 0",
        "[rank 0] other error.json",
    ]
    assert "[rank 1]" not in done.stdout
    (attempt,) = tmp_path.glob("logs/job7_*/attempt_1")
    assert (attempt / "1" / "stdout.log").read_text().startswith(f"seen trainer job7 {port} 2 1 1\n")
    assert (attempt / "filtered_stdout.log").read_text() == f"[trainer0]:seen trainer job7 {port} 2 1 0\n"
    findings = json.loads((tmp_path / "out.json").read_text())["findings"]
    assert [(one["code"], one["severity"], one["ranks"]) for one in findings] == [
        ("rank-failed", "warning", [1])
    ]


@pytest.mark.slow
def test_a_program_that_is_not_python_has_its_python_children_watched(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "dist.recv(torch.ones(1), 1 - dist.get_rank())\n"
    )
    done = run_command(
        "run", "--device=cpu", "--no-python", "sh", "-c", f"{sys.executable} train.py", cwd=tmp_path
    )
    assert done.returncode == 1
    assert "error[deadlock]" in done.stderr
