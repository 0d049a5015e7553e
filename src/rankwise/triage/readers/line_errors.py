"""Errors that are one line of output, from compilers, shells, launchers and CI services."""

import re

from rankwise.triage.causes import INFRASTRUCTURE, MAX_HEADLINE, Weight, weigh
from rankwise.triage.readers.tracebacks import Error, Frame, is_exception

# Most lines of a log have none of these, and are passed over at once.
CLUES = (
    "error", "err!", "fail", "fatal", "exception", "abort", "kill", " fault", "dumped", "timed out",
    "timeout", "time limit", "execution time", "what()", "undefined", "could not", "cannot ", "not found",
    "unable to", "denied", "no space", "quota", " lost", "signal", "the bus", "rate limit", "curl:", "pod ",
    "imagepull", "mismatch", "toomany", "too many", "gateway", "unavailable", "due to", "lint for", "unknown",
    "took >", "multiple def", "illegal", "(sig",
)  # fmt: skip
_ECHOED_SCRIPT = re.compile(r"\s*(?:\++ |echo |printf |# )")
_DIAGNOSTIC = re.compile(
    r"(?P<path>(?:[A-Z]:)?[^\s:(]{1,500}\.\w{1,5})"
    r"(?::(?P<line>\d{1,9})(?::\d+)?|\((?P<msvc_line>\d{1,9})(?:,\d+)?\) ?):"
    r" (?P<message>(?:fatal |runtime )?error\b.*)"
)
_BUILD_ERROR = re.compile(
    r"undefined reference to |multiple definition of |ld(?:\.\w+)?: (?:error: |cannot find )|error LNK\d+"
    r"|^CMake Error|^Undefined symbols for architecture|^(?:nvcc|ptxas) (?:fatal|error)|^error\[E\d+\]"
)
_RULES = tuple(
    (re.compile(pattern), weight)
    for pattern, weight in (
        (r"^what\(\): +(?P<message>.+)", None),
        (r'^C\+\+ exception with description "(?P<message>.+)', None),
        (r"(?P<message>Received signal: SIG(?!TERM|INT)[A-Z]+)", Weight.CRASH),
        (r"(?P<message>Got exit code -\d+ \(SIG(?:SEGV|BUS|ILL|FPE|KILL)\))", Weight.CRASH),
        (r"(?P<message>Watchdog caught collective operation timeout.*)", Weight.TIMEOUT),
        (r"ERROR: \w+Sanitizer: |symbol lookup error: |error while loading shared libraries", Weight.ERROR),
        (r"^\[  FAILED  \] \w+[./]|Assertion [`'].{1,300}' failed|^>>> Lint for ", Weight.MENTION),
        (r"^\S+ +FAIL: +accuracy=|^fail_accuracy$|: command not found$", Weight.MENTION),
        (r"(?P<message>Fatal Python error: Aborted)|Aborted +\(core dumped\)", Weight.ABORT),
        (r"(?P<message>Fatal Python error: .*)|Windows fatal exception: ", Weight.CRASH),
        (
            r"(?:^|\d )(?P<message>Segmentation fault|Bus error|Illegal instruction|Killed)(?: [ (]|$)",
            Weight.CRASH,
        ),
        (r"^Segmentation fault from GPU|^Memory access fault by GPU", Weight.CRASH),
        (r"Out of memory: Killed process|oom[-_]kill event|OOMKilled", Weight.CRASH),
        (
            r"^Command took >|has timed out|exceeded the maximum execution time|DUE TO TIME LIMIT",
            Weight.TIMEOUT,
        ),
        (r"^\++ Timeout \++$|^Timeout \(\d+:\d\d:\d\d\)!", Weight.TIMEOUT),
        (
            r"^(?:g?make(?:\[\d+\])?: \*\*\* |ninja: build stopped|FAILED: |\*\*\* .{0,40}failed)",
            Weight.WRAPPER,
        ),
        (r"^The following tests FAILED", Weight.WRAPPER),
        (r"^FAIL Required test coverage|^An error occurred \(\w+\)", Weight.HINT),
        (r"^error: (?:subprocess-exited|command '.{1,200}' failed)|^\S+ \d+/\d+ failed!", Weight.WRAPPER),
        (
            r"^(?:[\w.+-]{1,40}: )?(?:ERROR|[Ee]rror|FATAL|[Ff]atal(?: error)?|E): "
            r"|^npm (?:ERR!|error)|^\[ERROR\] |^(?:[A-Z][a-z]+ ){1,2}error:",
            Weight.HINT,
        ),
    )
)


def error_in_line(text: str) -> Error | None:
    text = text[: 2 * MAX_HEADLINE]
    lowered = text.lower()
    for clue in CLUES:
        if clue in lowered:
            return None if _ECHOED_SCRIPT.match(text) else _classify(text)
    return None


def _classify(text: str) -> Error | None:
    stripped = text.strip()
    if is_exception(text) and not text.startswith("Error"):
        return Error([stripped], weight=min(weigh(stripped[:MAX_HEADLINE]), Weight.MENTION))
    if INFRASTRUCTURE.search(stripped):
        return Error([stripped], weight=Weight.INFRASTRUCTURE)
    if found := _DIAGNOSTIC.match(stripped):
        frame = Frame(found["path"], int(found["line"] or found["msvc_line"]))
        return Error([found["message"]], [frame], weight=Weight.ERROR, is_build_error=True)
    if _BUILD_ERROR.search(stripped):
        return Error([stripped], weight=Weight.ERROR, is_build_error=True)
    for pattern, weight in _RULES:
        if found := pattern.search(stripped):
            return Error([found.groupdict().get("message") or stripped], weight=weight)
    return None
