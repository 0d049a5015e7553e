"""`rankwise compare`."""

import contextlib
import itertools
import shlex
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click

from rankwise.cli.output import Output, json_option, strict_option
from rankwise.cli.program_options import Request
from rankwise.compare.recording import RUNS_FOR_A_REFERENCE, RunConditions
from rankwise.compare.reference import Reference, load_reference, save_reference
from rankwise.launch.process.program import Program
from rankwise.session.device_choice import choose, one_device_name
from rankwise.session.drivers.ending import Ending
from rankwise.session.job import Job, check_world_size
from rankwise.support.errors import UsageError
from rankwise.support.files import reserve
from rankwise.support.text import count_of

if TYPE_CHECKING:
    from rankwise.session.drivers.comparing import Compared
    from rankwise.session.rank.observed import ObservedTask

_PROGRESS_SECONDS = 5
_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-n", "ranks", type=int, default=2, metavar="N", help="The number of ranks. [default: 2]")
@click.option("--device", help="cpu, virtual, or an accelerator such as cuda. [default: auto]")
@click.option("--reference-ranks", type=int, metavar="N", help="The reference's ranks. [default: 1]")
@click.option("--reference-device", metavar="DEVICE", help="The reference's device. [default: the run's]")
@click.option("--reference-args", metavar="ARGS", help="The reference's arguments, in place of the run's.")
@click.option(
    "--steps",
    type=click.IntRange(min=1),
    help=f"Optimizer steps to compare. [default: {RunConditions().steps}]",
)
@click.option("--same-weights", is_flag=True, help="Start both runs from the same made-up weights.")
@click.option("--no-dropout", is_flag=True, help="Take dropout out of both runs.")
@click.option("--save", type=_FILE, help="Keep the reference in this file.")
@click.option("--reference", "saved", type=_FILE, help="Compare with a saved reference, and do not run one.")
@click.option("-m", "--module", "is_module", is_flag=True, help="Run SCRIPT as a module, like python -m.")
@click.option(
    "--timeout", type=click.FloatRange(min=0), default=0, help="Stop a run after this many seconds."
)
@click.option("--ignore", multiple=True, metavar="CODE[:PACKAGE]", help="Switch a finding code off.")
@click.option("--record", type=_FILE, help="Write the run record here.")
@strict_option
@json_option
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def command(
    ranks: int,
    reference_ranks: int | None,
    reference_device: str | None,
    reference_args: str | None,
    steps: int | None,
    same_weights: bool,
    no_dropout: bool,
    save: Path | None,
    saved: Path | None,
    is_module: bool,
    script: str,
    arguments: tuple[str, ...],
    **given: Any,
) -> int:
    """Find where a script on several ranks first departs from the same script on one."""
    request = Request({"sanitize": None, "track_memory": False, **given})
    program = Program(script, arguments, is_module)
    program.check_exists()
    reference_program = Program(
        script, arguments if reference_args is None else _split(reference_args), is_module
    )
    reference_size = check_world_size(1 if reference_ranks is None else reference_ranks)
    conditions = RunConditions(
        steps=steps or RunConditions().steps, same_weights=same_weights, no_dropout=no_dropout
    )
    stored = None
    if saved is not None:
        if any(option is not None for option in (reference_ranks, reference_device, reference_args, save)):
            raise UsageError(
                "--reference is a finished run, so it goes with no --save or --reference-* option"
            )
        stored = _load(saved, steps, conditions)
    request.reserve_files()
    if save and not save.exists():  # An earlier reference stays until there is a new one.
        reserve(save)
    choice = choose(request.device, check_world_size(ranks), request.settings)
    request.announce(choice)
    reference_name = choice.device.name if reference_device is None else one_device_name(reference_device)
    reference_choice = choose(reference_name, reference_size, request.settings)

    from rankwise.session.drivers.conclusion import conclude
    from rankwise.session.supervisor.outcomes import to_outcome

    job = request.job(program, choice.device, ranks)
    reference_job = request.job(reference_program, reference_choice.device, reference_size)
    job, result, comparison = _compare(job, stored or reference_job, conditions, save, request.output)
    verdict = conclude(job, result)
    outcome = to_outcome(script, job, result, verdict)
    return request.report(
        Ending(outcome, int(outcome.status != "passed"), checked=verdict.checked),
        comparison.account(),
        first=comparison.first,
        steps=comparison.steps,
        agreed=comparison.agreed,
        not_compared=comparison.not_compared,
    )


def _split(arguments: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(arguments))
    except ValueError as error:
        raise UsageError(f"--reference-args cannot be split as a shell would: {error}") from error


def _load(path: Path, steps: int | None, asked: RunConditions) -> Reference:
    """The run follows the conditions that the reference was saved under."""
    reference = load_reference(path)
    kept = reference.conditions
    if steps not in (None, kept.steps):
        raise UsageError(f"{path} was saved with --steps {kept.steps}")
    if asked.same_weights > kept.same_weights:
        raise UsageError(f"{path} was saved without --same-weights")
    if asked.no_dropout > kept.no_dropout:
        raise UsageError(f"{path} was saved without --no-dropout")
    return reference


@contextlib.contextmanager
def _showing_steps(prefix: str, task: "ObservedTask") -> Iterator[None]:
    is_over = threading.Event()

    def show() -> None:
        shown = 0
        while not is_over.wait(_PROGRESS_SECONDS):
            if (steps := task.steps_so_far()) > shown:
                click.echo(f"{prefix} {steps} of at most {count_of(task.conditions.steps, 'step')}", err=True)
                shown = steps

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def _compare(
    job: Job, reference: Job | Reference, conditions: RunConditions, save: Path | None, output: Output
) -> "Compared":
    from rankwise.launch.crew import Terminal
    from rankwise.launch.forking import python_threads
    from rankwise.session.drivers import comparing
    from rankwise.session.drivers.pool import Pool
    from rankwise.session.supervisor.result import Result

    jobs = [job, *[reference] * RUNS_FOR_A_REFERENCE] if isinstance(reference, Job) else [job]
    numbers = itertools.count(1)

    def run(job: Job, purpose: comparing.RunPurpose) -> Result:
        where = f"{count_of(job.size, 'rank')} of {job.device.name}"
        prefix = f"rankwise: [{next(numbers)}/{len(jobs)}]"
        click.echo(f"{prefix} {purpose.value}, on {where}", err=True)
        with _showing_steps(prefix, cast("ObservedTask", job.task)):
            return pool.run(job, None if purpose is comparing.RunPurpose.NOISE else output.echo_ranks)

    with contextlib.closing(Pool(Terminal(), None, jobs=len(jobs))) as pool:
        pool.fork_templates(dict.fromkeys(each.device for each in jobs), python_threads())
        if isinstance(reference, Job):
            try:
                reference = comparing.make_reference(reference, conditions, run)
            except comparing.ReferenceFailed as failure:
                return failure.compared
            if save is not None:
                save_reference(save, reference)
        return comparing.run_against(reference, job, run)
