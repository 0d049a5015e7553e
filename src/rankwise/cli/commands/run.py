"""`rankwise run`."""

import os
from typing import Any

import click

from rankwise.cli.program_options import Request, program_options
from rankwise.cli.torchrun_options import read_flags, torchrun_options, whole_flag
from rankwise.launch.process.program import Program
from rankwise.session.device_choice import Choice, choose
from rankwise.session.drivers.templates import Templates
from rankwise.session.job import check_world_size
from rankwise.support.errors import UsageError

_EVERY_DEVICE = ("auto", "gpu")


@click.command(context_settings={"allow_interspersed_args": False, "token_normalize_func": whole_flag})
@program_options
@torchrun_options
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def command(script: str, arguments: tuple[str, ...], **given: Any) -> int:
    """Run a script on several ranks, as torchrun does, and say why it failed."""
    request = Request(given)
    options, rendezvous = read_flags(given)
    program = Program(script, arguments)
    if not given["run_path"]:  # As under torchrun, it overrules these two.
        program = Program(script, arguments, given["module"], given["no_python"])
    program.check_exists()
    request.reserve_files()
    ranks = given["nproc_per_node"].strip().lower()
    templates = Templates()
    click.get_current_context().call_on_close(templates.close)
    if ranks != "1":
        # Forks of one interpreter hash strings alike, which would hide a loop over a set.
        templates.start_extra()
    size, choice = _fit(ranks, request)
    if options.has_virtual_local_rank and choice.device.is_virtual:
        raise UsageError("--virtual-local-rank is not supported on a virtual device")
    request.announce(choice)

    from rankwise.session.drivers.scripts import ScriptRun

    job = request.job(program, choice.device, size)
    run = ScriptRun(script, job, request.output.echo_ranks, options, templates)
    return request.report(run.launch(rendezvous, request.settings))


def _fit(ranks: str, request: Request) -> tuple[int, Choice]:
    if ranks == "cpu":
        size = check_world_size(len(os.sched_getaffinity(0)))
    elif ranks.isidentifier():
        choice = choose(request.device, 1, request.settings)
        if ranks not in (*_EVERY_DEVICE, choice.device.kind):
            raise UsageError(
                f"-n must be a whole number from 1 up, auto, cpu or {choice.device.kind}, not {ranks!r}"
            )
        return choice.device.count, choice
    else:
        size = check_world_size(int(ranks) if ranks.isdecimal() and len(ranks) < 100 else ranks)
    return size, choose(request.device, size, request.settings)
