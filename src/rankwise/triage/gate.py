"""What keeps a run from being green besides its failures, and what is stale in the ledger."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from rankwise.records.finding import Finding
from rankwise.triage.judging import Context
from rankwise.triage.ledger.file import Listing, names_one_file, unexpected_pass_finding
from rankwise.triage.names import NameSet, file_of
from rankwise.triage.results import Results

_MAX_NAMES_SHOWN = 20
_ON_PURPOSE = "if they were renamed, removed or marked on purpose, give --allow-vanished."


def check_runs(inputs: Sequence[Results], context: Context) -> Iterator[Finding]:
    for results in inputs:
        yield from results.findings
        yield from _collection_errors(results)
    yield from _empty_runs(inputs)
    if context.base:
        yield from _lost_tests(inputs, context.base)
        yield from _silenced_tests(inputs, context.base)
    yield from _stale_entries(inputs, context)


def _collection_errors(results: Results) -> Iterator[Finding]:
    if files := list(dict.fromkeys(failure.test for failure in results.failures if failure.in_collection)):
        yield Finding(
            code="collection-error",
            message=f"{results.source}: tests could not be collected from {_count(files, 'file')}",
            details=_listed(files),
        )


def _empty_runs(inputs: Sequence[Results]) -> Iterator[Finding]:
    """A shard may skip all its tests, but not every shard."""
    ran_any = any(_number_run(results) for results in inputs)
    for results in inputs:
        if results.has_test_run and not (results.counts and ran_any):
            why = f": all {results.counts.total():,} were skipped" if results.counts else ""
            yield Finding(code="no-tests", message=f"{results.source}: no test ran{why}")


def _number_run(results: Results) -> int:
    counts = results.counts
    return counts.total() - counts["skipped"] - len(results.not_run)


def _silenced_tests(inputs: Sequence[Results], base: Sequence[Results]) -> Iterator[Finding]:
    """An `xfail` mark hides a failure as well as a skip does. A known failure at least names it."""
    passed = NameSet(
        test for results in base for test, status in results.statuses.items() if status == "passed"
    )
    silenced = []
    excused = 0
    for results in inputs:
        known = {failure.test for failure in results.failures if failure.excuse}
        excused += len(known)
        for test, status in results.statuses.items():
            if status == "xfailed" and test not in known and passed.find(test):
                silenced.append(test)
    number = len(silenced)
    if any(results.unnamed for results in (*inputs, *base)):
        fewer_passes = _counted(base, "passed") - _counted(inputs, "passed")
        more_expected = _counted(inputs, "xfailed") - excused - _counted(base, "xfailed")
        number = max(number, min(fewer_passes, more_expected))
    if number > 0:
        message = f"{number:,} of the tests that passed on the base are now expected to fail"
        yield Finding(code="vanished-tests", message=message, details=_listed(silenced), hint=_ON_PURPOSE)


def _counted(inputs: Sequence[Results], status: str) -> int:
    return sum(results.counts[status] for results in inputs)


def _lost_tests(inputs: Sequence[Results], base: Sequence[Results]) -> Iterator[Finding]:
    present = NameSet(test for results in inputs for test in results.statuses)
    ran = NameSet(
        test for results in inputs for test, status in results.statuses.items() if status != "skipped"
    )
    broken_files = {failure.test for results in base for failure in results.failures if failure.in_collection}
    before = {test for results in base for test, status in results.statuses.items() if status != "skipped"}
    missing = [test for test in sorted(before - broken_files) if ran.find(test) is None]
    vanished = [test for test in missing if present.find(test) is None]
    if any(results.unnamed for results in (*inputs, *base)) and (fewer := _total(base) - _total(inputs)) > 0:
        yield Finding(
            code="vanished-tests",
            message=f"the run has {fewer:,} fewer tests than the base",
            hint=_ON_PURPOSE,
        )
    elif vanished and not any(results.unnamed for results in inputs):
        message = f"{_count(vanished, 'test')} of the base did not run"
        yield Finding(code="vanished-tests", message=message, details=_listed(vanished), hint=_ON_PURPOSE)
    if skipped := [test for test in missing if present.find(test) is not None]:
        message = f"{_count(skipped, 'test')} that ran on the base now skipped"
        yield Finding(code="vanished-tests", message=message, details=_listed(skipped), hint=_ON_PURPOSE)


def _total(inputs: Sequence[Results]) -> int:
    """The tests that ran. Named ones count once, however many files have them."""
    named = {test for results in inputs for test, status in results.statuses.items() if status != "skipped"}
    return len(named) + sum(results.unnamed.total() - results.unnamed["skipped"] for results in inputs)


def _stale_entries(inputs: Sequence[Results], context: Context) -> Iterator[Finding]:
    ledger = context.ledger
    if not ledger.entries:
        return
    yield from ledger.expired_findings(context.today)
    for results in inputs:
        yield from _unexpected_passes(results, context)
    yield from ledger.unmatched_findings(stale_listings(inputs, context))


def stale_listings(inputs: Sequence[Results], context: Context) -> Iterator[Listing]:
    """The files may be one shard of many, so a name in another test file that exists is left alone."""
    if not inputs or not all(results.names_every_test for results in inputs):
        return
    ledger = context.ledger
    tests = {test for results in inputs for test in results.statuses}
    files = NameSet(file_of(test) for test in tests if "::" in test)
    devices = {context.device, *(device for results in inputs for device in results.devices.values())}
    for listing in ledger.unmatched(tests):
        path = names_one_file(listing.pattern)
        if path and not files.find(path):
            if not (ledger.path.parent / path).exists():
                yield listing
        elif not (limit := ledger.entries[listing.number].devices) or devices.intersection(limit):
            yield listing


def _unexpected_passes(results: Results, context: Context) -> Iterator[Finding]:
    for test, status in results.statuses.items():
        if status == "passed" and (entries := context.ledger.entries_of(test)):
            held = [entry for entry in entries if not entry.why_not_in(context.setting_of(test, results))]
            if strict := [entry for entry in held if not entry.flaky]:
                yield replace(unexpected_pass_finding(test, strict[0]), severity="warning")


def _count(names: Sequence[str], noun: str) -> str:
    return f"{len(names):,} {noun}{'' if len(names) == 1 else 's'}"


def _listed(names: Sequence[str]) -> str:
    more = [f"and {len(names) - _MAX_NAMES_SHOWN:,} more"] if len(names) > _MAX_NAMES_SHOWN else []
    return "\n".join([*names[:_MAX_NAMES_SHOWN], *more])
