"""The lines in which launchers, schedulers and CI services say how a process or a job ended."""

import re

CLUES = (
    "exit", "return", "signal", "sigsegv", "sigabrt", "sigbus", "sigill", "sigfpe", "sigterm",
    "kill", "cancel", "evict", "preempt", "abort", "timed out", "dumped",
    "job ", "deadline", "terminated", "finished: ", "orphan",
)  # fmt: skip
"""In lower case. Each line that this module knows has one."""

_STATUS = re.compile(
    r"\b(?:exit|return)(?:ed|s|ing)?[ _-]?(?:with )?(?:a )?(?:non-?zero )?(?:(?:exit|return|error) ?)?"
    r"(?:code|status|value)\W{0,4}?(-?\d{1,10})\b|\bexited (?:with |\()(-?\d{1,3})\b",
    re.IGNORECASE,
)
_DEATH = re.compile(
    r"\b(?:on|by|with|received|caught|got) signal\b|\bSIG(?:KILL|SEGV|ABRT|BUS|ILL|FPE|TERM)\b"
    r"|(?<![\w/.-])(?<!\b0 )(?:killed|cancell?ed|evicted|preempted|aborted|timed out|core dumped)(?![\w/-])"
    r"|\bjob (?:has )?failed|deadline ?exceeded|^terminated$|^finished: (?:failure|unstable)|non-?zero exit",
    re.IGNORECASE,
)
_SUCCESS = re.compile(r"(?:Job succeeded|Finished: SUCCESS|Cleaning up orphan processes)$")


def has_clue(text: str) -> bool:
    lowered = text.lower()
    return any(clue in lowered for clue in CLUES)


def exit_status_in(text: str) -> int | None:
    found = _STATUS.search(text)
    return int(found[1] or found[2]) if found else None


def tells_of_a_death(text: str) -> bool:
    return bool(_DEATH.search(text))


def tells_of_success(text: str) -> bool:
    """The CI service has come to the job's end, and would have marked a step that failed."""
    return bool(_SUCCESS.match(text))
