"""Reads JUnit XML as a stream. junitparser builds the whole tree, and captured output can make that huge."""

import re
from dataclasses import dataclass, field
from typing import IO
from xml.parsers import expat

from rankwise.records.run import JUNIT_OWNER, RUN_CODES, Status
from rankwise.support.errors import UsageError
from rankwise.triage.causes import cause_from
from rankwise.triage.names import from_class_name
from rankwise.triage.readers.scanner import causes_in
from rankwise.triage.results import Failure, Results

MAX_DEPTH = 100
MAX_TAG_BYTES = 32 * 2**20
_CHUNK_BYTES = 2**20
_KEPT_CHARACTERS = 2**18
"""Of a longer report or output, this much of the start and of the end is read."""

_PROBLEMS: dict[str, Status] = {"failure": "failed", "error": "error"}
_EARLIER_ATTEMPTS = ("flakyFailure", "flakyError", "rerunFailure", "rerunError", "rerun")
_OUTPUTS = ("system-out", "system-err")
_SUITES = ("testsuites", "testsuite")
_STATUS_ATTRIBUTES: dict[str, Status] = {
    **dict.fromkeys(("notrun", "disabled", "skipped"), "skipped"),
    **dict.fromkeys(("fail", "failed", "failure", "error"), "failed"),
}
_COLLECTION_FAILURE = "collection failure"
_SUBTEST = re.compile(r"(\w+) ([\[(].*[\])])")


@dataclass
class _Text:
    start: str = ""
    end: str = ""

    def add(self, text: str) -> None:
        if len(self.start) < _KEPT_CHARACTERS:
            self.start += text
        else:
            self.end = (self.end + text)[-_KEPT_CHARACTERS:]

    def __str__(self) -> str:
        return self.start + self.end


@dataclass
class _Case:
    attributes: dict[str, str]
    problems: list[tuple[str, str, _Text]] = field(default_factory=list)
    """The tag, the message and the text of each."""
    skipped: dict[str, str] | None = None
    output: _Text = field(default_factory=_Text)


def read_junit(file: IO[bytes], results: Results) -> None:
    _Reader(results).read(file)


class _Reader:
    def __init__(self, results: Results) -> None:
        self._results = results
        self._depth = 0
        self._case: _Case | None = None
        self._text: _Text | None = None
        self._text_depth = 0
        self._awaited_failures: list[int] = []
        """For each open suite, how many failures must have been found by its end."""
        self._found_failures = 0

    def read(self, file: IO[bytes]) -> None:
        parser = expat.ParserCreate()
        parser.buffer_text = True
        parser.StartElementHandler = self._start
        parser.EndElementHandler = self._end
        parser.CharacterDataHandler = self._characters
        parser.EntityDeclHandler = self._refuse_entity
        chunk, fed = file.read(_CHUNK_BYTES).lstrip(), 0
        try:
            while chunk:
                parser.Parse(chunk)
                fed += len(chunk)
                if fed - parser.CurrentByteIndex > MAX_TAG_BYTES:
                    raise self._error(f"has a tag longer than the limit of {MAX_TAG_BYTES:,} bytes")
                chunk = file.read(_CHUNK_BYTES)
            parser.Parse(b"", True)
        except (expat.ExpatError, LookupError) as error:
            raise self._error(f"is not well-formed XML: {error}") from error
        self._results.has_test_run = True
        statuses = self._results.statuses
        self._results.passed_on_retry = {
            test for test in self._results.passed_on_retry if statuses[test] not in _PROBLEMS.values()
        }

    def _error(self, what: str) -> UsageError:
        return UsageError(f"{self._results.source} {what}")

    def _refuse_entity(self, *_: object) -> None:
        raise self._error("declares XML entities, which JUnit files do not need and Rankwise refuses")

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        self._depth += 1
        if self._depth == 1 and tag not in _SUITES:
            raise self._error(f"is not JUnit XML: it starts with <{tag[:50]}>, not <testsuites>")
        if self._depth > MAX_DEPTH:
            raise self._error(f"is nested more deeply than the limit of {MAX_DEPTH}")
        if tag == "testcase":
            if self._case is not None:
                raise self._error("is not JUnit XML: it has a <testcase> inside another")
            self._case = _Case(attributes)
        elif self._case is not None:
            self._start_in_case(self._case, tag, attributes)
        elif tag in _SUITES:
            declared = sum(_number(attributes.get(name, "")) for name in ("failures", "errors"))
            self._awaited_failures.append(self._found_failures + declared)
        elif tag == "property":
            owner, _, code = attributes.get("name", "").partition(".")
            if owner == JUNIT_OWNER and code in RUN_CODES:
                self._results.add_run_finding(code, attributes.get("value", ""))
        elif tag in _PROBLEMS:
            self._found_failures += 1
            self._results.add_failure(Failure(test="", cause=cause_from(_message(attributes))))

    def _start_in_case(self, case: _Case, tag: str, attributes: dict[str, str]) -> None:
        if self._text is not None:
            return
        self._text_depth = self._depth
        if tag in _PROBLEMS or tag in _EARLIER_ATTEMPTS:
            self._text = _Text()
            case.problems.append((tag, _message(attributes), self._text))
        elif tag in _OUTPUTS:
            self._text = case.output
            self._text.add("\n")
        elif tag == "skipped":
            case.skipped = attributes

    def _characters(self, text: str) -> None:
        if self._text is not None:
            self._text.add(text)

    def _end(self, tag: str) -> None:
        if self._depth == self._text_depth:
            self._text = None
        self._depth -= 1
        if tag == "testcase" and self._case is not None:
            self._end_case(self._case)
            self._case = None
        elif tag in _SUITES and self._case is None and self._awaited_failures.pop() > self._found_failures:
            self._results.add_gap("a suite counts more failures than its cases show")

    def _end_case(self, case: _Case) -> None:
        code = case.attributes.get("name", "")
        if case.attributes.get("classname") != JUNIT_OWNER or code not in RUN_CODES:
            self._add(case)
            return
        for _, message, _ in case.problems:
            self._found_failures += 1
            self._results.add_run_finding(code, message)

    def _add(self, case: _Case) -> None:
        results = self._results
        test, subtest = _name(case)
        final = [problem for problem in case.problems if problem[0] in _PROBLEMS]
        if final:
            self._found_failures += len(final)
            results.add_status(test, _PROBLEMS[final[0][0]])
        elif not case.attributes.get("name"):
            results.add_gap("a case has no name, which is how pytest leaves a test that was interrupted")
            return
        elif case.skipped is not None and "xfail" in case.skipped.get("type", "").lower():
            results.add_expected_failure(test, case.skipped.get("message", ""), subtest)
        elif case.skipped is not None:
            results.add_skip(test, case.skipped.get("message", ""))
        else:
            status = _STATUS_ATTRIBUTES.get(case.attributes.get("status", "").lower(), "passed")
            self._found_failures += status == "failed"
            results.add_status(test, status)
            if case.problems:
                results.passed_on_retry.add(test)
        for _, message, text in final or case.problems:
            in_collection = message == _COLLECTION_FAILURE or "::_FailedTest::" in test
            for cause in causes_in(str(text), str(case.output), message):
                results.add_failure(
                    Failure(test=test, subtest=subtest, cause=cause, in_collection=in_collection)
                )


def _number(text: str) -> int:
    found = re.search(r"\d{1,9}", text)
    return int(found[0]) if found else 0


def _message(attributes: dict[str, str]) -> str:
    message, kind = attributes.get("message", ""), attributes.get("type", "")
    return message if kind in message or not kind.endswith(("Error", "Exception")) else f"{kind}: {message}"


def _name(case: _Case) -> tuple[str, str]:
    attributes = case.attributes
    name, class_name = attributes.get("name", "") or "(unnamed)", attributes.get("classname", "")
    if any(message == _COLLECTION_FAILURE for _, message, _ in case.problems):
        return from_class_name(f"{class_name}.{name}", ""), ""
    subtest = _SUBTEST.fullmatch(name)
    test = from_class_name(class_name, subtest[1] if subtest else name, attributes.get("file", ""))
    return test, subtest[2] if subtest else ""
