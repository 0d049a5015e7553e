"""Gathers the ranks' accounts into one answer, and puts it in words."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from rankwise.dry.plan import DryRun
from rankwise.memory.analysis.holdings import columns, holding_rows
from rankwise.records.dry import Answer, MadeUpRead, RankAccount, RankKind, Traffic
from rankwise.records.finding import Finding, name_ranks, shown_path
from rankwise.support.text import count_of
from rankwise.support.units import format_size

_ALIKE_WITHIN = 0.01
_KINDS_SHOWN = 4
_PARTS_SHOWN = 5
_SAVINGS_SHOWN = 3
_READS_SHOWN = 5


def gather(
    accounts: Iterable[tuple[RankAccount, tuple[Traffic, ...]]],
    plan: DryRun,
    size: int,
    *,
    notes: Sequence[str],
    is_whole: bool,
) -> tuple[Answer, list[Finding]]:
    """Only one account of each kind is kept, so there may be thousands."""
    kinds: list[RankKind] = []
    simulated = []
    findings: list[Finding] = []
    reads: dict[tuple[str, int, str], MadeUpRead] = {}
    all_notes = dict.fromkeys(notes)
    for account, traffic in accounts:
        simulated.append(account.figures)
        findings += account.findings
        is_whole = is_whole and account.is_whole
        all_notes.update(dict.fromkeys(account.notes))
        for read in account.reads:
            reads.setdefault((read.path, read.line, read.what), read)
        _sort_in(kinds, RankKind(ranks=(account.figures.rank,), account=account, traffic=traffic))
    answer = Answer(
        world_size=size,
        memory_bytes=plan.memory,
        steps_asked=plan.steps,
        simulated=tuple(simulated),
        kinds=tuple(sorted(kinds, key=lambda kind: kind.account.figures.spare_bytes)),
        reads=tuple(reads[key] for key in sorted(reads)),
        notes=tuple(all_notes),
        is_whole=is_whole,
    )
    return answer, findings


def _sort_in(kinds: list[RankKind], new: RankKind) -> None:
    figures = new.account.figures
    for index, kind in enumerate(kinds):
        known = kind.account.figures
        if (
            known.fits == figures.fits
            and abs(known.peak_bytes - figures.peak_bytes) <= _ALIKE_WITHIN * known.peak_bytes
        ):
            tightest = new if figures.spare_bytes < known.spare_bytes else kind
            kinds[index] = replace(tightest, ranks=kind.ranks + new.ranks)
            return
    kinds.append(new)


def headline(answer: Answer) -> str:
    if not answer.kinds:
        return "no answer: no rank came to the end of its steps"
    figures = answer.kinds[0].account.figures
    needed = format_size(figures.peak_reserved_bytes + figures.allowance_bytes)
    need = f"rank {figures.rank} needs {needed} of {format_size(answer.memory_bytes)}"
    if answer.fits is False:
        return f"does not fit: {need}, {format_size(-figures.spare_bytes)} too much"
    if answer.fits is None:
        return f"no answer: not every rank came to the end of its steps; {need}"
    return f"fits: {need}, with {format_size(figures.spare_bytes)} to spare{_reservation(answer)}"


def _reservation(answer: Answer) -> str:
    steps = min(figures.steps for figures in answer.simulated)
    if steps == 0:
        return ", but no training step was seen"
    if steps < (answer.steps_asked or 0):
        return f", but the program ended after {count_of(steps, 'step')} of {answer.steps_asked}"
    return ""


def describe(answer: Answer) -> list[str]:
    """The lines below the headline."""
    lines = []
    for kind in answer.kinds[:_KINDS_SHOWN]:
        lines += [_summary(kind), *(f"  {line}".rstrip() for line in _details(kind))]
    lines += map(_summary, answer.kinds[_KINDS_SHOWN:])
    return lines + remarks(answer)


def remarks(answer: Answer) -> list[str]:
    lines = []
    if answer.reads:
        places = list(dict.fromkeys(map(_place, answer.reads)))
        more = f" and {len(places) - _READS_SHOWN} more" if len(places) > _READS_SHOWN else ""
        lines.append(f"made-up values were read at {', '.join(places[:_READS_SHOWN])}{more}")
    lines += [f"note: {note}" for note in answer.notes]
    if answer.simulated:
        lines.append(_coverage(answer))
    return lines


def _place(read: MadeUpRead) -> str:
    return f"{shown_path(read.path)}:{read.line} ({read.what})" if read.path else f"no line ({read.what})"


def _coverage(answer: Answer) -> str:
    steps = max(figures.steps for figures in answer.simulated)
    length = f"for {count_of(steps, 'step')}" if steps else "without a training step"
    if len(answer.simulated) == answer.world_size:
        return f"every rank ran {length}"
    ran = name_ranks(figures.rank for figures in answer.simulated)
    return (
        f"{ran} of {answer.world_size:,} ran {length}. What only another rank does was not seen, "
        "such as a branch on its number; --ranks all runs each"
    )


def _summary(kind: RankKind) -> str:
    figures = kind.account.figures
    return (
        f"{name_ranks(kind.ranks)}: {format_size(figures.peak_bytes)} allocated, "
        f"{format_size(figures.peak_reserved_bytes)} reserved ({kind.account.allocator} allocator)"
    )


def _details(kind: RankKind) -> list[str]:
    account = kind.account
    peak = account.timeline.device.peak
    savings = [(f"up to {format_size(one.bytes)}", one.advice) for one in account.savings[:_SAVINGS_SHOWN]]
    sections = {
        "allowance": [_parts(account.allowance, "for ")],
        "by phase": [", ".join(f"{phase} {format_size(size)}" for phase, size in account.phases.items())],
        "by kind": [_parts(peak.kinds)],
        "by module": [_parts(account.modules)],
        "by line": holding_rows(peak.holdings, _PARTS_SHOWN),
        "to save": columns(savings),
        "each step": _traffic_rows(kind.traffic),
    }
    if account.retries and account.figures.fits:
        sections["near limit"] = [
            f"the allocator empties its cache {count_of(account.retries, 'time')}, which is slow"
        ]
    rows = []
    for title, lines in sections.items():
        for number, line in enumerate(filter(None, lines)):
            rows.append(("" if number else title, line))
    return columns(rows)


def _parts(sizes: Mapping[str, int], preposition: str = "") -> str:
    parts = [f"{format_size(size)} {preposition}{name}" for name, size in sizes.items()]
    if rest := list(sizes.values())[_PARTS_SHOWN:]:
        parts[_PARTS_SHOWN:] = [f"{format_size(sum(rest))} in {len(rest)} more"]
    return ", ".join(parts)


def _traffic_rows(traffic: Sequence[Traffic]) -> list[str]:
    by_group: dict[str, list[str]] = {}
    for entry in traffic:
        group = f"{entry.group} ({count_of(entry.members, 'rank')})"
        by_group.setdefault(group, []).append(f"{format_size(entry.bytes)} in {entry.calls:,} {entry.op}")
    return [f"{group}: {', '.join(calls)}" for group, calls in by_group.items()]
