"""`rankwise dry-run`."""

import contextlib
import os
from pathlib import Path
from typing import Any

import click

from rankwise.cli.program_options import Request, program_options
from rankwise.dry import plan as plans
from rankwise.dry.allocator.settings import settings_in
from rankwise.dry.analysis.answer import describe, headline, remarks
from rankwise.launch.process.program import Program
from rankwise.records.dry import Answer
from rankwise.session.device_choice import choose_for_dry_run
from rankwise.session.drivers.ending import Ending
from rankwise.session.drivers.templates import Templates
from rankwise.session.job import check_world_size
from rankwise.support.files import reserve, write_atomically

_ENOUGH_TO_PRELOAD = 3


@click.command("dry-run", context_settings={"allow_interspersed_args": False})
@click.option("-n", "size", type=int, required=True, metavar="N", help="The number of ranks of the real job.")
@click.option("--memory", default=plans.DEFAULT_MEMORY, show_default=True, help="Of each device.")
@click.option(
    "--allocator",
    type=click.Choice(plans.ALLOCATORS, case_sensitive=False),
    help="[default: as PYTORCH_ALLOC_CONF says]",
)
@click.option("--ranks", metavar="0,7|all", help="The ranks to run. [default: representatives]")
@click.option(
    "--steps",
    type=click.IntRange(min=1),
    default=plans.DEFAULT_STEPS,
    show_default=True,
    help="Steps to run.",
)
@click.option(
    "--per-machine",
    type=int,
    default=plans.DEFAULT_PER_MACHINE,
    show_default=True,
    help="Devices in a machine.",
)
@click.option(
    "--allowance", metavar="SIZE", help="For the context, NCCL and workspaces. [default: an estimate]"
)
@click.option(
    "--html", type=click.Path(dir_okay=False, path_type=Path), help="Write the timelines to one page."
)
@click.option("-m", "--module", "is_module", is_flag=True, help="Run SCRIPT as a module, like python -m.")
@program_options
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def command(script: str, arguments: tuple[str, ...], size: int, html: Path | None, **given: Any) -> int:
    """Say whether a job would fit and not hang on many GPUs, without any."""
    request, plan = Request(given), plans.plan_from(given)
    plan.check_ranks(check_world_size(size, plans.MAX_DRY_WORLD_SIZE))
    settings_in(os.environ)
    program = Program(script, arguments, given["is_module"])
    program.check_exists()
    request.reserve_files()
    if html is not None:
        reserve(html)
    templates = Templates(expected_jobs=_ENOUGH_TO_PRELOAD)
    click.get_current_context().with_resource(contextlib.closing(templates))
    if size > 1:
        # Forks of one interpreter hash strings alike, which would hide a loop over a set.
        templates.start_extra()
    choice = choose_for_dry_run(request.device, request.settings, is_named=bool(given["device"]))
    request.announce(choice)

    from rankwise.launch.crew import Terminal
    from rankwise.launch.forking import python_threads
    from rankwise.session.drivers.conclusion import conclude
    from rankwise.session.supervisor.outcomes import to_outcome
    from rankwise.session.supervisor.relay import run_dry

    job = request.job(program, choice.device, size, plan)
    templates.fork([job.device], python_threads(), has_run_user_code=False)
    result = run_dry(job, plan, templates.for_job(job.device), Terminal(), request.output.echo_ranks)
    verdict = conclude(job, result)
    outcome, answer = to_outcome(script, job, result, verdict), result.answer
    assert answer is not None
    request.output.say("\n".join([headline(answer), *describe(answer)]))
    if html is not None:
        from rankwise.report.memory_page import render_memory_page

        timelines = [kind.account.timeline for kind in answer.kinds]
        words = [headline(answer), *remarks(answer)]
        write_atomically(html, render_memory_page(timelines, outcome.findings, None, words, title="Dry run"))
    ending = Ending(outcome, int(outcome.status != "passed"), checked=verdict.checked)
    return request.report(ending, **_as_json(answer))


def _as_json(answer: Answer) -> dict[str, object]:
    kinds = []
    for kind in answer.kinds:
        account, peak = kind.account, kind.account.timeline.device.peak
        kinds.append(
            {
                "ranks": kind.ranks,
                "allocator": account.allocator,
                "allowance": account.allowance,
                "phases": account.phases,
                "kinds": peak.kinds,
                "modules": account.modules,
                "holdings": peak.holdings,
                "savings": account.savings,
                "traffic": kind.traffic,
            }
        )
    return {
        "fits": answer.fits,
        "world_size": answer.world_size,
        "memory_bytes": answer.memory_bytes,
        "simulated": answer.simulated,
        "kinds_of_rank": kinds,
        "made_up_reads": answer.reads,
        "notes": answer.notes,
    }
