"""Turns what the ranks did into a verdict: one finding for each fault, and footnotes for what followed."""

import signal
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from rankwise.instruments.host import INSTRUMENT_CRASHED, split_off_crashes
from rankwise.records.checked import Checked
from rankwise.records.finding import Finding, Location, has_error, locate, name_ranks, short_path, shown_path
from rankwise.records.run import RankOutcome, RankStatus
from rankwise.session.messages import Failure, Skip
from rankwise.session.supervisor.lateness import awaited_call, open_loop, route_in
from rankwise.session.supervisor.result import RankState, Result

_HEADLINE_CHARACTERS = 300


@dataclass(frozen=True)
class Verdict:
    findings: list[Finding]
    ranks: tuple[RankOutcome, ...]
    skip: Skip | None
    """Set only when nothing failed."""
    checked: Checked

    @property
    def failed(self) -> bool:
        return has_error(self.findings)


def judge(result: Result) -> Verdict:
    """A checker's finding explains the ranks that it names. Any other's fault is a finding of its own."""
    states = result.ranks
    skip = next((state.skip for state in states if state.skip), None)
    crashes, reported = split_off_crashes(result.findings)
    crashes_in_children, reported_in_children = split_off_crashes(result.of_children)
    crashes += crashes_in_children
    of_checkers = fold([*reported, *_explanations(result)])
    of_children = fold(reported_in_children)
    faults = []
    # An error in the processes that the ranks started stops those, and the ranks then fail of that.
    if not has_error(of_children):
        faults = _own_faults(states, of_checkers)
        if not faults and not has_error(of_checkers) and skip is None:
            faults = _unexplained_findings(states)
    own = [*faults, *of_checkers]
    blamed = {rank for finding in own if finding.severity == "error" for rank in finding.ranks}
    if has_error(own):
        of_children += fold(result.child_casualties)
    findings = sorted([*of_children, *own], key=lambda finding: finding.severity != "error")
    if has_error(findings):
        skip = None
        notes = _footnotes(states, faults, findings, blamed)
        findings[0] = replace(findings[0], details="\n".join([*findings[0].details.splitlines(), *notes]))
    codes = {finding.code for finding in findings}
    outcomes = tuple(_rank_outcome(state, state.rank in blamed, codes) for state in states)
    if crashes:
        skip = None
        findings = sorted([*findings, *fold(crashes)], key=lambda finding: finding.severity != "error")
    return Verdict(findings, outcomes, skip, result.checked)


def timeout_finding(late: Sequence[RankState], what: str) -> Finding:
    """Ranks that are inside a communication call are most likely waiting for those that are not."""
    holding_up = [state for state in late if not state.stack.is_communicating] or list(late)
    at_fault = [state.rank for state in holding_up]
    waiting = [state for state in late if state.rank not in at_fault]
    message, hint = f"{name_ranks(at_fault)} {what}", "if the code is only slow, raise the time-out."
    loops = {state.rank: loop for state in holding_up if (loop := open_loop(state.stack))}
    locations: list[Location] = []
    for state in holding_up:
        route, loop = route_in(state.stack), loops.get(state.rank)
        if route is None or route.line != loop:
            locations += locate(route, state.rank)
        locations += locate(loop, state.rank, "loops here")
    for state in waiting:
        locations += locate(route_in(state.stack), state.rank, "waits here")
    if waiting:
        peers, call = name_ranks(state.rank for state in waiting), awaited_call(waiting[0].stack)
        message += f"; {peers} waited in {call}"
        hint = (
            f"{name_ranks(at_fault)} never came to that call. If the code is only slow, raise the time-out."
        )
        if loops:
            path, number = next(iter(loops.values()))
            message += f" for {name_ranks(loops)}, still in the loop at {shown_path(path)}:{number}"
            hint = (
                f"if the loop waits for something that {peers} has skipped, or does only after {call}, "
                "neither can ever go on. Make sure that the loop ends on every path, also after an error."
            )
    return Finding(
        code="timeout",
        message=message,
        hint=hint,
        ranks=tuple(at_fault),
        locations=tuple(locations),
        details=_stacks([*holding_up, *waiting]),
    )


def lost_machine_finding(reason: str, *ranks: int) -> Finding:
    return Finding(code="machine-lost", message=reason, ranks=ranks)


def _own_faults(states: Sequence[RankState], of_checkers: Sequence[Finding]) -> list[Finding]:
    explained = _explained_ranks(of_checkers)
    suspects = [state for state in states if state.rank not in explained]
    failures = _failure_findings(suspects)
    has_cause = bool(failures) or has_error(of_checkers) or any(state.skip for state in states)
    return failures + _crash_findings([state for state in suspects if _crashed_on_its_own(state, has_cause)])


def _explained_ranks(findings: Iterable[Finding]) -> set[int]:
    """A time-out names ranks, but no cause."""
    ranks: set[int] = set()
    for finding in findings:
        if finding.severity == "error" and finding.code not in ("timeout", INSTRUMENT_CRASHED):
            ranks.update(finding.ranks)
    return ranks


def _explanations(result: Result) -> list[Finding]:
    """Of the ranks that no finding names. On the others, an error is what followed from that finding."""
    named = _explained_ranks(result.findings)
    failures = (failure for state in result.ranks if state.rank not in named for failure in state.failures)
    return [failure.explanation for failure in failures if failure.explanation]


def fold(findings: Iterable[Finding]) -> list[Finding]:
    """Ranks that report the same code at the same lines share one finding."""
    folded: dict[Hashable, Finding] = {}
    for finding in findings:
        lines = frozenset((at.path, at.line) for at in finding.locations)
        key = (finding.code, finding.severity, lines or finding.message)
        first = folded.setdefault(key, finding)
        if not set(finding.ranks) <= set(first.ranks):
            ranks = tuple(sorted({*first.ranks, *finding.ranks}))
            locations = tuple(dict.fromkeys([*first.locations, *finding.locations]))
            folded[key] = replace(first, ranks=ranks, locations=locations)
    return list(folded.values())


def _headline(message: str) -> str:
    first = message.partition("\n")[0]
    return first if len(first) <= _HEADLINE_CHARACTERS else first[:_HEADLINE_CHARACTERS] + "..."


def _failure_findings(states: Iterable[RankState]) -> list[Finding]:
    alike: defaultdict[Hashable, dict[int, Failure]] = defaultdict(dict)
    for state in states:
        for failure in state.own_failures:
            at, kind = failure.location, failure.message.partition(":")[0]
            alike[(at.path, at.line, kind) if at else failure.message].setdefault(state.rank, failure)
    return [_failure_finding(failures) for failures in alike.values()]


def _failure_finding(failures: dict[int, Failure]) -> Finding:
    first = next(iter(failures.values()))
    differ = len({_headline(failure.message) for failure in failures.values()}) > 1
    return Finding(
        code="rank-failed",
        message=f"{name_ranks(failures)} failed: {_headline(first.message)}",
        ranks=tuple(failures),
        locations=tuple(
            replace(failure.location, note=_headline(failure.message) if differ else "")
            for failure in failures.values()
            if failure.location
        ),
        details=first.traceback,
    )


def _crashed_on_its_own(state: RankState, has_cause: bool) -> bool:
    """Backends abort a rank whose peer has left the script, say for a teardown's barrier."""
    aborted_by_backend = state.exit_status == -signal.SIGABRT and state.stack.is_communicating
    return state.crashed and not (has_cause and aborted_by_backend)


def describe_status(status: int, auxiliary: str = "was ") -> str:
    if status >= 0:
        return f"exited with status {status}"
    names = {known.value: known.name for known in signal.Signals}
    return f"{auxiliary}killed by {names.get(-status, f'signal {-status}')}"


def _describe_exit(state: RankState, auxiliary: str = "was ") -> str:
    status = state.exit_status or 0
    ending = ""
    if status >= 0 and not state.finished:
        ending = " before its code had ended"
    elif status < 0 and state.finished:
        ending = " as it exited"
    return describe_status(status, auxiliary) + ending


def _crash_findings(states: Iterable[RankState]) -> list[Finding]:
    alike: defaultdict[Hashable, list[RankState]] = defaultdict(list)
    for state in states:
        alike[_describe_exit(state), state.stack.user_line].append(state)
    return [_crash_finding(group) for group in alike.values()]


def _crash_finding(states: Sequence[RankState]) -> Finding:
    first, ranks = states[0], tuple(state.rank for state in states)
    what = _describe_exit(first, "was " if len(ranks) == 1 else "were ")
    from_outside = first.exit_status == -signal.SIGKILL and not first.stack.threads
    return Finding(
        code="rank-crashed",
        message=f"{name_ranks(ranks)} {what}",
        hint="the system sends SIGKILL when memory runs out; see dmesg." if from_outside else "",
        ranks=ranks,
        locations=tuple(at for state in states for at in locate(route_in(state.stack), state.rank)),
        details=_stacks(states),
    )


def _unexplained_findings(states: Sequence[RankState]) -> list[Finding]:
    """No rank has a fault of its own, and yet not all of them passed."""
    cut_off = {state.rank: state.failures[0] for state in states if state.failures}
    gone = [state for state in states if not state.failures and not state.stopped]
    if cut_off and gone:
        ranks = tuple(state.rank for state in gone)
        places = [at for state in gone for at in locate(state.stack.user_line, state.rank)]
        waits = [replace(fault.location, note="waited") for fault in cut_off.values() if fault.location]
        message = f"{name_ranks(ranks)} ended while {name_ranks(cut_off)} still communicated"
        return [Finding(code="missing-rank", message=message, ranks=ranks, locations=(*places, *waits))]
    if cut_off:
        return [_failure_finding(cut_off)]
    stopped = tuple(state.rank for state in states if state.stopped)
    message = f"{name_ranks(stopped)} had to be stopped"
    return [Finding(code="rank-failed", message=message, ranks=stopped)] if stopped else []


def _stacks(states: Iterable[RankState]) -> str:
    alike: defaultdict[str, list[int]] = defaultdict(list)
    for state in states:
        if state.stack.threads:
            alike[str(state.stack)].append(state.rank)
    return "\n".join(f"stack of {name_ranks(ranks)}:\n{stack}" for stack, ranks in alike.items())


def _footnotes(
    states: Sequence[RankState], faults: Sequence[Finding], findings: Sequence[Finding], blamed: set[int]
) -> list[str]:
    """What became of the ranks whose end no finding tells."""
    shown = blamed | {at.rank for finding in findings for at in finding.locations}
    told = {rank for fault in faults for rank in fault.ranks}
    told |= {state.rank for state in states if _only_stopped(state) and state.rank in shown}
    codes = {finding.code for finding in findings}
    alike: defaultdict[str, list[int]] = defaultdict(list)
    for state in states:
        if state.rank not in told:
            for note in _aftermath(state, codes):
                alike[note].append(state.rank)
    return [f"note: {name_ranks(ranks)} {note}" for note, ranks in alike.items()]


def _only_stopped(state: RankState) -> bool:
    return state.stopped and not state.has_concluded


def _unexplained_failures(state: RankState, codes: set[str]) -> list[Failure]:
    """The rank's own errors, but for those that a finding puts in other words."""
    return [
        failure
        for failure in state.own_failures
        if failure.explanation is None or failure.explanation.code not in codes
    ]


def _aftermath(state: RankState, codes: set[str]) -> list[str]:
    notes = []
    for failure in _unexplained_failures(state, codes):
        notes.append(f"then failed{_place(failure.location)}: {_headline(failure.message)}")
    if state.failures and not state.own_failures:
        notes.append(f"then failed{_place(state.failures[0].location)}: connection closed by peer")
    if state.crashed:
        notes.append(f"then {_describe_exit(state).removeprefix('was ')}")
    if state.failures or state.crashed:
        return notes
    if state.skip:
        what = "failed as expected" if state.skip.is_expected_failure else "skipped"
        return [f"{what}: {state.skip.reason}"]
    if state.stopped:
        return [f"had to be stopped{_place(next(iter(locate(state.stack.user_line)), None))}"]
    return []


def _place(location: Location | None) -> str:
    return f" at {short_path(location.path)}:{location.line}" if location else ""


def _rank_outcome(state: RankState, is_blamed: bool, codes: set[str]) -> RankOutcome:
    errors = tuple(failure.message for failure in _unexplained_failures(state, codes))
    status: RankStatus = "passed"
    if state.crashed:
        return RankOutcome(state.rank, "crashed", _describe_exit(state), errors)
    if is_blamed or state.own_failures:
        status = "failed"
    elif state.skip:
        status = "skipped"
    elif state.failures or state.stopped:
        status = "stopped"
    failures = state.own_failures or state.failures
    return RankOutcome(state.rank, status, failures[0].message if failures else "", errors)
