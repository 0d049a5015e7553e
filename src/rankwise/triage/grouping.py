"""Puts failures with the same cause and status together."""

import shlex
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

from rankwise.records.group import Group
from rankwise.records.node_ids import without_device
from rankwise.triage.causes import Cause, Weight
from rankwise.triage.judging import Judged
from rankwise.triage.labels import is_device_limit, label
from rankwise.triage.names import file_of, without_parameters

Item = TypeVar("Item")

_MAX_REMARKS = 5


def gather(judged: Iterable[Judged]) -> list[list[Judged]]:
    """Largest first. The first member of each shows the cause."""
    gathered: dict[Hashable, list[Judged]] = defaultdict(list)
    for one in _without_aftermath(list(judged)):
        gathered[one.status, one.issue, one.failure.in_collection, _likeness(one)].append(one)
    return sorted(_join_pointers(list(gathered.values())), key=lambda members: -len(_names(members)))


def _without_aftermath(judged: Sequence[Judged]) -> Iterator[Judged]:
    """A later error is shown only if it is new and the test's first error is not."""
    told = {one.failure.name for one in judged if one.status == "new" and not one.failure.cause.is_aftermath}
    for one in judged:
        if not one.failure.cause.is_aftermath or (one.status == "new" and one.failure.name not in told):
            yield one


def describe(members: Sequence[Judged]) -> Group:
    first = members[0]
    cause, tests = first.failure.cause, _names(members)
    stack = next((one.failure.cause.stack for one in members if one.failure.cause.stack), "")
    unexplained = ("the file does not show the error beneath this one",) * (cause.weight is Weight.WRAPPER)
    return Group(
        cause=cause.headline,
        status=first.status,
        tests=tests,
        ranks=tuple(sorted({rank for one in members for rank in one.failure.cause.ranks})),
        labels=label(cause, tests, (one.device for one in members)),
        evidence=_first_few(remark for one in members for remark in _remarks(one)) + unexplained,
        location=cause.location,
        issues=(first.issue,) if first.issue else (),
        duplicates=_first_few(duplicate for one in members for duplicate in one.duplicates),
        details=stack if cause.message in stack else f"{stack}\n{cause.message}".strip(),
        reproduce=_command(first),
        environment=first.results.environment,
        is_device_limit=is_device_limit(cause.message or cause.headline),
    )


def _likeness(one: Judged) -> Hashable:
    """A generic message makes two failures one only if they were raised at one place, or by one test."""
    cause, test = one.failure.cause, one.failure.test
    if not cause.is_generic or one.issue:
        return cause.shape
    if cause.points_above:
        return cause.shape, one.results.source
    if cause.location is None or cause.weight is Weight.WRAPPER:
        return cause.shape, without_parameters(test)
    return cause.kind, cause.location.path.rpartition("/")[2], cause.location.line


def _join_pointers(groups: list[list[Judged]]) -> Iterator[list[Judged]]:
    """Failures that say only "see the cause above" join their file's one cause, unless that is a test's."""
    shown: dict[str, list[list[Judged]]] = defaultdict(list)
    pointers = []
    for members in groups:
        if _cause(members).points_above:
            pointers.append(members)
        else:
            for source in {one.results.source for one in members}:
                shown[source].append(members)
            yield members
    for members in pointers:
        home, *others = shown[members[0].results.source] or [members]
        is_of_the_job = not any(one.failure.test and _shows_it(one) for one in home)
        are_new = home[0].status == members[0].status == "new"
        if others or home is members or _cause(home).is_generic or not (is_of_the_job and are_new):
            yield members
            continue
        wrapper = _cause(members).headline
        remark = f"{len(members):,} show only a wrapper, and the job has no other cause: {wrapper}"
        home.extend(one._replace(evidence=(remark,)) for one in members)


def _shows_it(one: Judged) -> bool:
    return not one.failure.cause.points_above


def _cause(members: Sequence[Judged]) -> Cause:
    return members[0].failure.cause


def _names(members: Iterable[Judged]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(one.failure.name for one in members if one.failure.test))


def _remarks(one: Judged) -> Iterator[str]:
    yield from one.evidence
    if one.failure.cause.note:
        yield one.failure.cause.note


def _first_few(items: Iterable[Item]) -> tuple[Item, ...]:
    return tuple(islice(dict.fromkeys(items), _MAX_REMARKS))


def _command(one: Judged) -> str:
    failure, command = one.failure, one.results.environment.command
    if "::" not in failure.test and not failure.in_collection:
        return shlex.join(command) if command else ""
    if failure.test.startswith("-"):
        return ""
    if not file_of(failure.test):
        return shlex.join(["pytest", "-k", " and ".join(without_parameters(failure.test).split("::"))])
    # Whether the id keeps its device depends on the marker, so ask for every variant.
    has_device = without_device(failure.test, failure.device) != failure.test
    test = without_parameters(failure.test) if has_device else failure.test
    return shlex.join(["pytest", test, *([f"--rankwise-device={failure.device}"] if failure.device else [])])
