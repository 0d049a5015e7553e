"""A pass needs evidence. This says what a run left unchecked, and when a warning is reason enough to fail."""

from collections.abc import Iterable

from msgspec.structs import replace

from rankwise.devices.device import Device
from rankwise.instruments.scope import Scope
from rankwise.records.checked import Checked
from rankwise.records.codes import communication
from rankwise.records.finding import Finding

NOTHING_CHECKED = "nothing-checked"
OWN_RANKS_ADVICE = "Run a program that starts its own ranks with `rankwise exec -- python SCRIPT`."

_COMMUNICATION_CODES = frozenset(code.name for code in communication.CODES)


def left_out(scope: Scope) -> Checked:
    """The checks that the device or the settings rule out."""
    gaps = []
    ignored = scope.ignored - {NOTHING_CHECKED}
    if ignored >= _COMMUNICATION_CODES:
        gaps.append("communication (switched off)")
        ignored -= _COMMUNICATION_CODES
    for rule in sorted(ignored):
        gaps.append(f"{rule} (ignored)")
    if not scope.device.is_virtual:
        gaps.append(f"device races (not visible on {scope.device.name})")
    return Checked(not_checked=tuple(gaps))


def nothing_checked(
    checked: Checked, scope: Scope, *, is_device_named: bool, is_measured: bool = False
) -> list[Finding]:
    """The warning for ranks that passed without giving the checkers anything to look at.

    `is_measured`: their memory was tracked, which needs no communication.
    """
    if checked.ranks < 2 or NOTHING_CHECKED in scope.ignored:
        return []
    device = scope.device
    # Ranks that met and then each worked on their own device have given the device's checks their work.
    # Under a library that proves nothing: accelerate makes a group even when it goes on to run alone.
    worked_alone = checked.have_met and bool(checked.device_operators) and not checked.libraries
    is_silent = checked.calls == 0 and not worked_alone and not is_measured
    # Where `auto` chose the device, a program that keeps to the CPU is most likely meant to.
    is_idle = checked.device_operators == 0 and (is_device_named or is_silent or bool(checked.libraries))
    omissions = []
    if is_silent:
        omissions.append("never communicated")
    if is_idle:
        omissions.append(f"never used the {device.name} device")
    if not omissions:
        return []
    message = f"the ranks {' and '.join(omissions)}"
    hint = "check that the code joins the process group and reaches its collectives."
    if is_idle or (checked.libraries and device.kind == "virtual"):
        hint = _advice_on_device(device, checked.libraries)
    hint += f" If this is meant, ignore {NOTHING_CHECKED}."
    return [Finding(code=NOTHING_CHECKED, severity="warning", message=message, hint=hint)]


def enforce(findings: Iterable[Finding], *, strict: bool) -> list[Finding]:
    """In a strict run each warning becomes an error, after the errors that were there already."""
    errors, warnings = [], []
    for finding in findings:
        if finding.severity == "error":
            errors.append(finding)
        elif strict:
            details = f"{finding.details}\nnote: this warning is an error because the run is strict".lstrip(
                "\n"
            )
            warnings.append(replace(finding, severity="error", details=details))
        else:
            warnings.append(finding)
    return errors + warnings


def _advice_on_device(device: Device, libraries: tuple[str, ...]) -> str:
    if device.kind != "virtual":
        return "put the model and its data on torch.accelerator.current_accelerator()."
    if libraries:
        return (
            f"{libraries[0]} does not know the device type virtual, so it uses the CPU or runs each rank "
            "alone. Use the device virtual-cuda, which it takes for a GPU."
        )
    return (
        "code that asks only for CUDA does not know the device type virtual: use the device virtual-cuda. "
        "For code that is meant for the CPU, use the device cpu."
    )
