"""One offline page for a run: its failure groups, its tests by device, and each test's findings."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from rankwise.records.gaps import Gaps
from rankwise.records.group import Triage
from rankwise.records.node_ids import without_device
from rankwise.records.run import Environment, MemoryCurve, Outcome, Status, Timeline
from rankwise.report import run_charts
from rankwise.report.gap_chart import GapChart, plot_gaps
from rankwise.report.pages import render_page
from rankwise.report.words import DEVICE_LIMITS, differences_heading, in_reading_order, skips_line, verdict_of
from rankwise.support.text import count_of, cut_middle

MAX_ROWS = 5000
MAX_DETAILS = 500
MAX_GROUPS = 200
_MAX_TEXT = 20_000
_MAX_PLOTS = 16
_WORST_FIRST: tuple[Status, ...] = ("failed", "error", "xpassed", "xfailed", "skipped", "passed")


class _Detail(NamedTuple):
    anchor: str
    name: str
    outcome: Outcome
    timelines: list[run_charts.TimelineChart]
    plots: list[run_charts.MemoryPlot]
    gap_charts: list[GapChart]


class _Cell(NamedTuple):
    status: Status
    anchor: str


def render_run(triage: Triage, outcomes: Sequence[Outcome], environment: Environment) -> bytes:
    ordered = sorted(outcomes, key=lambda outcome: (_WORST_FIRST.index(outcome.status), not outcome.findings))
    telling = [outcome for outcome in ordered if _has_details(outcome)]
    details = [_detail(f"test-{number}", outcome) for number, outcome in enumerate(telling[:MAX_DETAILS])]
    anchors = {id(detail.outcome): detail.anchor for detail in details}
    rows: dict[str, dict[str, _Cell]] = defaultdict(dict)
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for outcome in ordered:
        cells = rows[_row_name(outcome)] if not outcome.subtest or _has_details(outcome) else None
        if cells is not None and outcome.device not in cells:
            cells[outcome.device] = _Cell(outcome.status, anchors.get(id(outcome), ""))
            totals[outcome.device][outcome.status] += not outcome.subtest
    groups = in_reading_order(triage.groups)
    verdict = verdict_of(triage)
    return render_page(
        "run",
        title=verdict[0].upper() + verdict[1:],
        triage=triage,
        differences=triage.differences[:MAX_GROUPS],
        differences_heading=differences_heading(triage.differences),
        groups=groups[:MAX_GROUPS],
        device_limits=DEVICE_LIMITS,
        skips=[skips_line(skips) for skips in triage.skips[:MAX_GROUPS]],
        environment=environment,
        statuses=_WORST_FIRST,
        totals=dict(sorted(totals.items(), key=lambda item: (not item[0], item[0]))),
        rows=list(rows.items())[:MAX_ROWS],
        details=details,
        links={detail.name: detail.anchor for detail in reversed(details)},
        row_links={_row_name(detail.outcome): detail.anchor for detail in reversed(details)},
        left_out={
            "differences": len(triage.differences) - MAX_GROUPS,
            "groups": len(groups) - MAX_GROUPS,
            "skips": len(triage.skips) - MAX_GROUPS,
            "rows": len(rows) - MAX_ROWS,
            "details": len(telling) - MAX_DETAILS,
        },
        cut=lambda text: cut_middle(text, _MAX_TEXT),
        count_of=count_of,
        width=run_charts.WIDTH,
    )


def _has_details(outcome: Outcome) -> bool:
    return bool(outcome.findings or outcome.attachments or outcome.message or outcome.traceback)


def _detail(anchor: str, outcome: Outcome) -> _Detail:
    timelines = [one for one in outcome.attachments if isinstance(one, Timeline) and one.calls]
    curves = [one for one in outcome.attachments if isinstance(one, MemoryCurve)]
    highest = sorted(curves, key=lambda curve: -curve.peak_bytes)[:_MAX_PLOTS]
    return _Detail(
        anchor,
        f"{outcome.test} {outcome.subtest}".strip(),
        outcome,
        [run_charts.lay_out_timeline(timeline) for timeline in timelines[:_MAX_PLOTS]],
        [run_charts.plot_memory(curve) for curve in sorted(highest, key=lambda curve: curve.rank or 0)],
        [plot_gaps(one) for one in outcome.attachments if isinstance(one, Gaps) and one.points],
    )


def _row_name(outcome: Outcome) -> str:
    """Without the device in its id, so that a test's devices stand side by side."""
    return f"{without_device(outcome.test, outcome.device)} {outcome.subtest}".strip()
