"""`rankwise doctor`."""

import shutil
from pathlib import Path

import click

from rankwise.cli.output import Output, json_option
from rankwise.config.settings import Settings, load_project
from rankwise.devices.capability_names import CAPABILITY_NAMES, NAMES_BY_TOPIC, check_capability_names
from rankwise.devices.device import Device
from rankwise.records.capabilities import Capabilities
from rankwise.records.finding import Finding, FindingError, has_error
from rankwise.records.ignoring import ignore_rules
from rankwise.records.run import Environment
from rankwise.report.capability_table import capability_findings, capability_table
from rankwise.session.device_choice import AUTO, Choice, choose, device_names, one_device_name
from rankwise.session.environment import describe_environment
from rankwise.session.job import check_world_size
from rankwise.support.units import format_size


@click.command()
@click.option("--device", help="cpu, virtual, or an accelerator such as cuda. [default: auto]")
@click.option("-n", "ranks", type=int, metavar="N", help="The number of ranks. [default: 2, or 1 on one GPU]")
@json_option
@click.argument("names", metavar="[CAPABILITY]...", nargs=-1)
def command(device: str | None, ranks: int | None, output: Output, names: tuple[str, ...]) -> int:
    """Show the environment, and what a device and its backend really do on live ranks."""
    settings = load_project(Path.cwd()).settings
    names = check_capability_names(",".join(names)) or CAPABILITY_NAMES
    ignored = ignore_rules(settings.ignore)
    output.check_writable()
    name = one_device_name(device) if device is not None else device_names(settings.device or AUTO)[0]
    size, choice = _fit(name, ranks, settings)
    environment = describe_environment(["rankwise", "doctor"])
    output.say(_describe(environment, choice, size))
    capabilities, findings = _examine(choice.device, size, names)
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


def _examine(device: Device, size: int, names: tuple[str, ...]) -> tuple[Capabilities | None, list[Finding]]:
    from rankwise.doctor.examination import PROBES, probe

    try:
        capabilities = probe(device, size, {name: PROBES[name] for name in names})
    except FindingError as error:
        return None, list(error.args)
    return capabilities, capability_findings(capabilities)


def _describe(environment: Environment, choice: Choice, size: int) -> str:
    shared = Path("/dev/shm")
    rows = {
        "rankwise": environment.rankwise,
        "python": environment.python,
        "torch": environment.torch,
        "platform": environment.platform,
        "/dev/shm": f"{format_size(shutil.disk_usage(shared).free)} free" if shared.is_dir() else "missing",
        "device": choice,
        "ranks": size,
    }
    return "\n".join(f"{name:<10}{value}" for name, value in rows.items())
