"""`rankwise doctor`."""

import shutil
from pathlib import Path

import click

from rankwise.cli.output import Output, json_option
from rankwise.config.settings import Settings, load_project
from rankwise.devices.capability_names import CAPABILITY_NAMES, NAMES_BY_TOPIC, check_capability_names
from rankwise.devices.device import Device
from rankwise.devices.profile import VIRTUAL_DEVICES
from rankwise.records.capabilities import Capabilities
from rankwise.records.finding import Finding, FindingError, has_error
from rankwise.records.ignoring import ignore_rules
from rankwise.records.run import Environment
from rankwise.report.capability_table import capability_findings, capability_table
from rankwise.session.device_choice import AUTO, Choice, choose, device_names, find, one_device_name
from rankwise.session.environment import describe_environment
from rankwise.session.job import check_world_size
from rankwise.support.errors import UsageError
from rankwise.support.units import format_size

_RULE_SECONDS = 20.0


@click.command()
@click.option("--device", help="cpu, virtual, or an accelerator such as cuda. [default: auto]")
@click.option("-n", "ranks", type=int, metavar="N", help="The number of ranks. [default: 2, or 1 on one GPU]")
@click.option(
    "--against",
    type=click.Choice(list(VIRTUAL_DEVICES), case_sensitive=False),
    help="Try the virtual device's rules on both devices, and show where they differ.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(0, 86400, min_open=True),
    metavar="SECONDS",
    help="How long a probe may take before it counts as a hang. [default: 60, or 20 with --against]",
)
@json_option
@click.argument("names", metavar="[CAPABILITY or RULE]...", nargs=-1)
def command(
    device: str | None,
    ranks: int | None,
    against: str | None,
    timeout: float | None,
    output: Output,
    names: tuple[str, ...],
) -> int:
    """Show the environment, and what a device and its backend really do on live ranks."""
    settings = load_project(Path.cwd()).settings
    if against is None:
        return _show_capabilities(device, ranks, timeout, names, settings, output)
    if ranks is not None:
        raise UsageError("-n does not go with --against, since each rule has its own number of ranks")
    subject = _real_or_named(device, settings)
    return _check_predictions(subject, find(against, settings), timeout or _RULE_SECONDS, names, output)


def _show_capabilities(
    device: str | None,
    ranks: int | None,
    timeout: float | None,
    names: tuple[str, ...],
    settings: Settings,
    output: Output,
) -> int:
    names = check_capability_names(",".join(names)) or CAPABILITY_NAMES
    ignored = ignore_rules(settings.ignore)
    output.check_writable()
    name = one_device_name(device) if device is not None else device_names(settings.device or AUTO)[0]
    size, choice = _fit(name, ranks, settings)
    environment = describe_environment(["rankwise", "doctor"])
    output.say(_describe(environment, device=choice, ranks=size))
    capabilities, findings = _examine(choice.device, size, names, timeout)
    findings = [finding for finding in findings if finding.code not in ignored or has_error([finding])]
    if capabilities:
        output.say(capability_table(capabilities, NAMES_BY_TOPIC))
    if findings:
        output.say()
    for finding in findings:
        output.show(finding)
    output.write_json(
        findings,
        environment=environment,
        device=choice.device.name,
        backend=choice.device.backend,
        ranks=size,
        capabilities=capabilities.probed if capabilities else [],
    )
    return int(has_error(findings))


def _fit(name: str, ranks: int | None, settings: Settings) -> tuple[int, Choice]:
    choice = choose(name, 1 if ranks is None else check_world_size(ranks), settings)
    return ranks or (min(2, choice.device.count) if choice.device.is_real else 2), choice


def _examine(
    device: Device, size: int, names: tuple[str, ...], timeout: float | None
) -> tuple[Capabilities | None, list[Finding]]:
    from rankwise.doctor.examination import PROBE_SECONDS, PROBES, probe

    try:
        capabilities = probe(
            device, size, {name: PROBES[name] for name in names}, seconds=timeout or PROBE_SECONDS
        )
    except FindingError as error:
        return None, list(error.args)
    return capabilities, capability_findings(capabilities)


def _real_or_named(name: str | None, settings: Settings) -> Device:
    """The project's own `device` does not count, since that is often the virtual one."""
    name = AUTO if name is None else one_device_name(name)
    choice = choose(name, 1, settings)
    if name == AUTO and not choice.device.is_real:
        raise UsageError(f"--against needs a real device to compare with, and {choice.reason}")
    return choice.device


def _check_predictions(
    device: Device, virtual: Device, seconds: float, names: tuple[str, ...], output: Output
) -> int:
    from rankwise.doctor import prediction
    from rankwise.doctor.hardware import describe_hardware

    rules = prediction.rules_named(names)
    output.check_writable()
    environment = describe_environment(["rankwise", "doctor", "--against", virtual.name])
    hardware = describe_hardware(device)
    output.say(_describe(environment, device=Choice(device), **hardware, against=Choice(virtual)) + "\n")
    trials = []
    findings: list[Finding] = []
    try:
        for rule in rules:
            trials.append(prediction.try_rule(rule, device, virtual, seconds))
            output.say(prediction.row_of(trials[-1]))
    except FindingError as error:
        findings += error.args
    findings += prediction.findings_of(trials, device, virtual)
    for finding in findings:
        output.say()
        output.show(finding)
    output.say(f"\n{prediction.summary_of(trials)}")
    if not findings and not any(trial.agree for trial in trials):
        raise UsageError(f"none of these rules can be tried on {device.name}")
    output.write_json(
        findings,
        environment=environment,
        device=device.name,
        backend=device.backend,
        hardware=hardware,
        against=virtual.name,
        rules=trials,
    )
    return int(has_error(findings))


def _describe(environment: Environment, **more: object) -> str:
    shared = Path("/dev/shm")
    rows = {
        "rankwise": environment.rankwise,
        "python": environment.python,
        "torch": environment.torch,
        "platform": environment.platform,
        "/dev/shm": f"{format_size(shutil.disk_usage(shared).free)} free" if shared.is_dir() else "missing",
        **more,
    }
    return "\n".join(f"{name:<10}{value}" for name, value in rows.items())
