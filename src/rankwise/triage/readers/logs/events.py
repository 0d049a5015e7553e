"""Recognises the lines in which pytest and unittest speak of their tests."""

import re
from collections import Counter
from dataclasses import dataclass

from rankwise.records.run import RUN_CODES, Status
from rankwise.triage.names import from_unittest


@dataclass(frozen=True, slots=True)
class Start:
    """A test run begins."""


@dataclass(frozen=True, slots=True)
class Collected:
    number: int


@dataclass(frozen=True, slots=True)
class Running:
    """A test has begun; `rest` is output on the same line."""

    test: str
    rest: str = ""


@dataclass(frozen=True, slots=True)
class Ended:
    test: str
    """Empty for the test that is running."""
    status: Status | None
    """None for an attempt that failed and is repeated."""
    subtest: str = ""
    message: str = ""
    in_summary: bool = False


@dataclass(frozen=True, slots=True)
class Heading:
    """Starts the report of one failure. The title is `Class.test (subtest)`, or a node id."""

    title: str
    subtest: str = ""
    in_collection: bool = False
    is_node_id: bool = False


@dataclass(frozen=True, slots=True)
class Part:
    """One of pytest's parts, such as FAILURES or the warnings summary."""

    name: str


@dataclass(frozen=True, slots=True)
class Captured:
    """The output of a failed test follows."""


@dataclass(frozen=True, slots=True)
class Stopped:
    reason: str


@dataclass(frozen=True, slots=True)
class Totals:
    counts: Counter[str]


@dataclass(frozen=True, slots=True)
class GaveUp:
    """PyTorch's runner names a test once more, from another folder, when its retries are spent."""

    test: str


@dataclass(frozen=True, slots=True)
class RunFinding:
    """What Rankwise's plugin says about the run as a whole."""

    code: str
    message: str


@dataclass(frozen=True, slots=True)
class Skipped:
    """A line of pytest's summary, which names no test."""

    count: int
    reason: str


Event = (
    RunFinding
    | Start
    | GaveUp
    | Collected
    | Running
    | Ended
    | Heading
    | Part
    | Captured
    | Stopped
    | Totals
    | Skipped
)

_STATUSES: dict[str, Status | None] = {
    **dict.fromkeys(("PASSED", "ok"), "passed"),
    **dict.fromkeys(("FAILED", "FAIL", "SUBFAILED", "SUBFAIL"), "failed"),
    **dict.fromkeys(("SKIPPED", "skipped"), "skipped"),
    **dict.fromkeys(("XFAIL", "SUBXFAIL", "expected failure"), "xfailed"),
    **dict.fromkeys(("XPASS", "unexpected success"), "xpassed"),
    "ERROR": "error",
    "RERUN": None,
}
_WORD = r"(?P<word>PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS|RERUN|SUBFAILED|SUBFAIL|SUBXFAIL)"
_SUBTEST = r"(?P<subtest>[\[(].{0,300}?[\])])?"
_NODE = r"[^\s:\[]{1,500}::[^\s\[]{1,500}(?:\[.{0,1000}?\])?"
_WORD_FIRST = re.compile(
    rf"(?P<worker>\[gw\d+\] (?:\[[ \d/%]+\] )?)?{_WORD}{_SUBTEST} (?:\[[\d.]+s\] )?"
    rf"(?P<test>{_NODE}|[^\s:]{{1,500}}\.py)(?: - (?P<message>.*))?$"
)
_TEST_FIRST = re.compile(rf"(?P<test>(?=[^\s:]{{1,500}}\.py::){_NODE})(?: <- \S+)?(?: (?P<rest>.*))?$")
_WORD_ALONE = re.compile(rf"{_WORD}{_SUBTEST}(?: \((?P<message>.*)\))?(?: \[[\d.]+s\])?(?: *\[[ \d/%]+\])?$")
_DOTS = re.compile(r"(?:\S+\.py )?[.FEsxXRuy]+ +\[[ \d/%]+\]$")
_RUN_FINDING = re.compile(rf"error\[({'|'.join(RUN_CODES)})\]: (.{{0,300}})")
_SKIPPED = re.compile(r"SKIPPED \[(\d{1,9})\] \S+?(?::\d+)?: (.{0,1000})")
_COLLECTED = re.compile(r"(?:collecting \.\.\. )?collected (\d{1,9}) items?(?:.* (\d{1,9}) selected)?")
_RULED = re.compile(r"([=_!-])\1* (.+) \1+$")
_TITLE = re.compile(r"(?:ERROR at \w+ of )?(\[doctest\] \S+|[^\s\[]+(?:\[.*?\])?)(?: ([\[(].*[\])]))?")
_PYTEST_TOTALS = re.compile(r"(?:no tests ran|\d{1,9} [a-z ]{1,30}(?:, \d{1,9} [a-z ]{1,30})*) in [\d.]+ ?s")
_UNITTEST_NAME = r"(\w+ \([\w.]+\))(?: ([\[(].*[\])]))?"
_UNITTEST_HEADING = re.compile(rf"(?:ERROR|FAIL|UNEXPECTED SUCCESS)(?: \[[\d.]+s\])?: {_UNITTEST_NAME}$")
_UNITTEST_RUNNING = re.compile(r" {0,2}(test\w* \([\w.]+\))(?: [\[(].*?[\])])?(?: \.\.\.(.*))?$")
_UNITTEST_WORD = re.compile(r" ?(ok|FAIL|ERROR|skipped|expected failure|unexpected success)(?: ['\"(].*)?$")
_UNITTEST_RAN = re.compile(r"Ran (\d{1,9}) tests? in [\d.]+s$")
_UNITTEST_END = re.compile(r"(?:OK|FAILED|NO TESTS RAN)(?: \(((?:[a-z ]+=\d{1,9}(?:, )?)+)\))?$")
_COUNTED = {
    **{word: word for word in ("passed", "failed", "error", "skipped", "xfailed", "xpassed")},
    **dict.fromkeys(("failures", "unexpected successes"), "failed"),
    "errors": "error",
    "expected failures": "xfailed",
}


class EventReader:
    def __init__(self) -> None:
        self._ran: int | None = None
        """unittest gives its totals in two lines."""
        self._awaits_word = False

    def read(self, text: str) -> Event | None:
        if not text:
            return None
        if text[0] in "=_!-" and (ruled := _RULED.match(text)):
            return _read_ruled(*ruled.groups())
        if text.startswith("error[") and (found := _RUN_FINDING.match(text)):
            return RunFinding(found[1], found[2])
        return self._read_unittest(text) or _read_pytest(text)

    def _read_unittest(self, text: str) -> Event | None:
        if self._ran is not None and (end := _UNITTEST_END.match(text)):
            counts = _counts(re.findall(r"(\w[a-z ]+)=(\d+)", end[1] or ""))
            counts["passed"], self._ran = max(0, self._ran - counts.total()), None
            return Totals(counts)
        if self._awaits_word and (word := _UNITTEST_WORD.match(text.rpartition(" ...")[2])):
            self._awaits_word = False
            return Ended("", _STATUSES[word[1]])
        if text.startswith("Ran ") and (ran := _UNITTEST_RAN.match(text)):
            self._ran = int(ran[1])
            return Part("totals")
        return self._read_unittest_name(text) if " (" in text else None

    def _read_unittest_name(self, text: str) -> Event | None:
        if heading := _UNITTEST_HEADING.match(text):
            self._awaits_word = False
            if "loader._FailedTest" in heading[1]:
                return Heading(heading[1].partition(" ")[0], in_collection=True, is_node_id=True)
            return Heading(from_unittest(heading[1]), heading[2] or "", is_node_id=True)
        if running := _UNITTEST_RUNNING.match(text):
            word = _UNITTEST_WORD.match(running[2] or "")
            self._awaits_word = word is None
            test = from_unittest(running[1])
            return Ended(test, _STATUSES[word[1]]) if word else Running(test, (running[2] or "").strip())
        return None


def may_be_event(text: str) -> bool:
    """Whatever the lines before it were."""
    is_of_unittest = _UNITTEST_END.match(text) or _UNITTEST_WORD.match(text.rpartition(" ...")[2])
    return bool(is_of_unittest) or EventReader().read(text) is not None


def _read_ruled(rule: str, title: str) -> Event | None:
    if rule == "-":
        return Captured() if title.startswith("Captured ") else None
    if rule == "!":
        return Stopped(title)
    if rule == "=":
        return Start() if title == "test session starts" else _read_totals(title) or Part(title)
    if title.startswith("ERROR collecting "):
        return Heading(title.removeprefix("ERROR collecting "), in_collection=True, is_node_id=True)
    named = None if title.startswith("_ ") else _TITLE.fullmatch(title)
    return Heading(named[1], named[2] or "") if named else None


def _read_pytest(text: str) -> Event | None:
    if text.startswith("FAILED CONSISTENTLY: "):
        return GaveUp(text.partition(": ")[2])
    if "('RERUN', {" in text:
        text = text.partition("('RERUN', {")[0] + "RERUN"
    if text[0] in "[PFESXR" and (event := _read_word_first(text)):
        return event
    if ".py::" in text and (found := _TEST_FIRST.match(text)):
        word = _WORD_ALONE.match(found["rest"] or "")
        return _verdict(found["test"], word) if word else Running(found["test"], found["rest"] or "")
    if text.startswith("collect") and (found := _COLLECTED.match(text)):
        return Collected(int(found[2] or found[1]))
    if text.endswith("]") and _DOTS.match(text):
        return Running("")
    return _read_totals(text) if " in " in text else None


def _read_word_first(text: str) -> Event | None:
    if found := _SKIPPED.match(text):
        return Skipped(int(found[1]), found[2])
    if found := _WORD_FIRST.match(text):
        return _verdict(found["test"], found, in_summary=not found["worker"])
    if found := _WORD_ALONE.match(text):
        return _verdict("", found)
    return None


def _verdict(test: str, found: re.Match[str], *, in_summary: bool = False) -> Ended:
    return Ended(test, _STATUSES[found["word"]], found["subtest"] or "", found["message"] or "", in_summary)


def _read_totals(text: str) -> Totals | None:
    found = _PYTEST_TOTALS.match(text)
    if found is None:
        return None
    pairs = [(word, number) for number, word in re.findall(r"(\d+) ([a-z]+)", found[0])]
    is_pytests = not pairs or pairs[0][0] in (*_COUNTED, "deselected", "warning", "warnings")
    return Totals(_counts(pairs)) if is_pytests else None


def _counts(pairs: list[tuple[str, str]]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for word, number in pairs:
        if word in _COUNTED:
            counts[_COUNTED[word]] += int(number)
    return counts
