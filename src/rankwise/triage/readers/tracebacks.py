"""Follows one writer's lines and finds its exceptions, in Python's format and in pytest's."""

import re
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from rankwise.records.finding import Location
from rankwise.support.frames import Owner, owner_of
from rankwise.triage.causes import MAX_HEADLINE, MAX_MESSAGE, Cause, Weight, headline_of, weigh

_MAX_FRAMES = 60
_SHOWN_FRAMES = 8
_MAX_MESSAGE_LINES = 40
_MAX_STRAY_LINES = 20

_FRAME = re.compile(r'(\s*)File "([^"]{1,500})", line (\d{1,9})(,?)(?: in (\S+))?$')
_PYTEST_FRAME = re.compile(r"([^\s:>]{1,500}\.\w{1,5}):(\d{1,9}):(?: in (\S+)| [\w.]+)?$")
_PYTEST_ERROR = re.compile(r"E(?: {3,}(?![ =])|$)")
_EXCEPTION = re.compile(r"(?:(?:[\w<>]+\.)+\w+|_?[A-Z]\w*[a-z]\w*)(?:\(\w+\))?(?::(?: |$)|$)")
_SURE_EXCEPTION = re.compile(r"[\w.]*(?:Error|Exception)(?:: |:$)")
_DOTTED_EXCEPTION = re.compile(r"(?:\w+\.)+[A-Z]\w*: ")
_LIKELY_EXCEPTION = re.compile(r"\w+\.|\w*(?:Error|Exception|Interrupt|Exit|Failed)\b")
_GROUP_MARGIN = re.compile(r" {2,12}[|+] ")
_REPEAT_COMMAND = re.compile(r"python (\S+\.py) (?:-k )?(\w+)\.(test\w*)$")


@dataclass(slots=True)
class Frame:
    path: str
    line: int
    function: str = ""
    source: str = ""


@dataclass(slots=True)
class Error:
    """An error whose message may still grow."""

    lines: list[str]
    frames: list[Frame] = field(default_factory=list)
    rank: int | None = None
    weight: Weight | None = None
    """None for an exception, which is weighed by its message."""
    is_marked: bool = False
    """The test runner marked it as the test's error, so it is not text from the source code."""
    outer: str = ""
    """The messages of the exceptions that were raised from this one."""
    test: str = ""
    is_replaced: bool = False
    is_build_error: bool = False
    is_of_a_group: bool = False
    seen_at: int = 0
    """How many lines of ordinary output came before it."""

    def causes(self) -> list[Cause]:
        return [self.freeze()]

    def freeze(self) -> Cause:
        message = "\n".join(self.lines).strip().partition("\nTo execute this test, run")[0].rstrip()
        headline = headline_of(message)
        return Cause(
            headline=headline,
            weight=self._weigh(headline),
            message=f"{message[:MAX_MESSAGE]}{self.outer}",
            location=_users_line(self.frames),
            ranks=() if self.rank is None else (self.rank,),
            stack="\n".join(_describe(frame) for frame in self.frames[-_SHOWN_FRAMES:]),
            test=self.test or _test_in(self.frames),
        )

    def _weigh(self, headline: str) -> Weight:
        """Whatever it sounds like, what the user's code raised is a fault, as is each member of a group."""
        if self.weight is not None:
            return self.weight
        weight = weigh(headline)
        if weight in (Weight.INFRASTRUCTURE, Weight.LOST_PEER) and _was_raised_by_hand(self.frames):
            return Weight.ERROR
        return Weight.ERROR if self.is_of_a_group and weight is not Weight.WRAPPER else weight

    @property
    def is_wrapper(self) -> bool:
        return (self.weight or weigh(self.lines[0][:MAX_HEADLINE])) is Weight.WRAPPER


class TracebackReader:
    def __init__(self, found: Callable[[Error], None], rank: int | None) -> None:
        self.rank = rank
        self.last: Error | None = None
        self.is_unfinished = False
        """A traceback has begun, and its error has not been read."""
        self._found = found
        self._frames: deque[Frame] = deque(maxlen=_MAX_FRAMES)
        self._frame_indent: int | None = None
        """Set while inside one of Python's tracebacks."""
        self._has_heading = False
        """Frames without "Traceback" above them may be only a stack, as after Dynamo's "from user code"."""
        self._stray_lines = 0
        self._growing: Error | None = None
        self._unplaced: Error | None = None
        """pytest's long format names the place after the error."""
        self._marked_source = ""
        self._in_pytest_error = False
        self._in_group = False
        self._link = ""
        self._announcer: Error | None = None
        """An error whose message leads up to another process's traceback."""
        self._is_ignored = False

    @property
    def is_idle(self) -> bool:
        """Whether it has seen nothing that the next lines might continue."""
        has_stack = bool(self._frames or self._has_heading or self._marked_source)
        return not (self.last or has_stack or self._link or self._is_ignored or self._in_group)

    @property
    def awaits_error(self) -> bool:
        """Whether a line that looks like any other could be the name of an exception."""
        return self._frame_indent is not None or self._in_group

    def feed(self, text: str) -> str | None:
        """Returns the text if it may hold an error of another kind."""
        marker = _PYTEST_ERROR.match(text) if text.startswith("E") else None
        if text == "E" and not self._in_pytest_error:
            marker = None  # unittest's sign of progress.
        starts_block = bool(marker) and not self._in_pytest_error
        if self._in_pytest_error and not marker:
            self._growing = self._frame_indent = None
        self._in_pytest_error = bool(marker)
        if marker:
            text = text[1:]
        elif self._in_group or "Exception Group Traceback" in text:
            text = self._without_group_margin(text)
        if self._read_structure(text):
            return None
        if starts_block:
            self._unplaced = self._raise(text.strip())
            return None
        if self._frame_indent is not None:
            return self._read_in_traceback(text, self._frame_indent)
        return self._read_outside(text)

    def add_line_error(self, error: Error) -> None:
        """An error that is one line of output. A stack that faulthandler prints next belongs to it."""
        self.last = error
        self._found(error)

    def _without_group_margin(self, text: str) -> str:
        margin = _GROUP_MARGIN.match(text)
        self._in_group = text.lstrip().startswith(("|", "+"))
        if self._in_group and not margin:
            starts_member = self._has_heading = any(character.isdigit() for character in text[:80])
            self._growing, self._frame_indent = None, 1 if starts_member else None
            return " "
        return text[margin.end() :] if margin else text

    def _read_structure(self, text: str) -> bool:
        if text.endswith("(most recent call last):"):
            self.is_unfinished = True
            growing = self._growing
            if growing is not None and len(growing.lines) == 1 and growing.lines[0].endswith(":"):
                self._announcer = growing
            self._frames.clear()
            self._growing, self._stray_lines, self._has_heading = None, 0, True
            self._frame_indent = _indent(text) + 2 if "traceback :" not in text else 4
        elif 'File "' in text and (frame := _FRAME.match(text)):
            self._read_frame(frame)
        elif text.endswith(("following exception:", "another exception occurred:")):
            self._growing, self._link = None, "cause" if "direct cause" in text else "context"
        elif text.startswith(("Exception ignored ", "--- Logging error ---")):
            self._growing, self._is_ignored = None, True
        else:
            return False
        return True

    def _read_frame(self, match: re.Match[str]) -> None:
        indent, path, line, comma, function = match.groups()
        frame = Frame(path, int(line), function or "")
        if function and not comma:  # faulthandler's format, with the innermost frame first.
            last = self.last
            if last and last.weight in (Weight.CRASH, Weight.ABORT) and len(last.frames) < _MAX_FRAMES:
                last.frames.insert(0, frame)
            return
        if self._frame_indent is None:
            self._frames.clear()
            self._has_heading = False
        self._frames.append(frame)
        self._growing, self._frame_indent, self._stray_lines = None, len(indent), 0

    def _read_in_traceback(self, text: str, frame_indent: int) -> str | None:
        stripped = text.strip()
        if _indent(text) >= frame_indent and not (is_exception(text) or _DOTTED_EXCEPTION.match(text)):
            if self._frames and not self._frames[-1].source:
                self._frames[-1].source = stripped[:200]
        elif _EXCEPTION.match(stripped) and (self._has_heading or _LIKELY_EXCEPTION.match(stripped)):
            self._raise(stripped)
        elif stripped:
            self._stray_lines += 1
            if self._stray_lines > _MAX_STRAY_LINES:
                self._frame_indent = None
            return text
        return None

    def _read_outside(self, text: str) -> str | None:
        if self._in_pytest_error or not self._read_pytest_frame(text):
            growing = self._growing
            if growing is None:
                return text
            if repeat := _REPEAT_COMMAND.search(text[-500:]):
                growing.test = "::".join(repeat.groups())
            growing.lines.append(text.strip()[:MAX_HEADLINE])
            if len(growing.lines) >= _MAX_MESSAGE_LINES and not self._in_pytest_error:
                self._growing = None
            del growing.lines[10 * _MAX_MESSAGE_LINES :]
            if growing.is_wrapper or not self._in_pytest_error:
                return text.strip()
        return None

    def _read_pytest_frame(self, text: str) -> bool:
        if text.startswith(">   "):
            self._marked_source = text[1:].strip()[:200]
        elif text[:1] == " ":
            if self._frames and self._frames[-1].function and not self._frames[-1].source:
                self._frames[-1].source = text.strip()[:200]
            return False
        elif ":" in text and (match := _PYTEST_FRAME.match(text)):
            frame = Frame(match[1], int(match[2]), match[3] or "", self._marked_source)
            ends_error = self._unplaced is not None and not match[3] and not text.endswith(":")
            (self._unplaced.frames if self._unplaced and ends_error else self._frames).append(frame)
            self._growing, self._unplaced, self._marked_source = None, None, ""
        else:
            return False
        return True

    def _raise(self, first_line: str) -> Error:
        error = Error([first_line], list(self._frames), self.rank, is_marked=self._in_pytest_error)
        error.is_of_a_group, self.is_unfinished = self._in_group, False
        announcer, self._announcer = self._announcer, None
        if announcer is not None and not announcer.is_wrapper:
            announcer.weight, error.outer = Weight.WRAPPER, f"\n{announcer.lines[0]}"
        if self._is_ignored:
            error.weight, error.frames = Weight.HINT, []
        self._frames.clear()
        self._growing, self._frame_indent, self._is_ignored = error, None, False
        self._follow_link(error)
        return error

    def _follow_link(self, error: Error) -> None:
        """`raise B from A` is caused by A. But B raised while A was being handled is a fault of its own."""
        inner, link, self._link = self.last, self._link, ""
        if inner is not None and link and not error.is_wrapper:
            if link == "cause" and not inner.is_wrapper:
                inner.outer = f"{inner.outer}\n{error.lines[0]}"[:MAX_MESSAGE]
                inner.frames = (error.frames + inner.frames)[-_MAX_FRAMES:] if inner.frames else error.frames
                inner.is_marked |= error.is_marked
                inner.weight = None if is_exception(inner.lines[0]) else inner.weight
                return
            inner.is_replaced = True
        self.add_line_error(error)


def is_exception(text: str) -> bool:
    return bool(_SURE_EXCEPTION.match(text))


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())


def _was_raised_by_hand(frames: Sequence[Frame]) -> bool:
    if not frames or not frames[-1].source.startswith("raise "):
        return False
    path = frames[-1].path
    return owner_of(path) is Owner.USER or path.endswith("mock.py")


def _users_line(frames: Sequence[Frame]) -> Location | None:
    for frame in reversed(frames):
        if owner_of(frame.path) is not Owner.MACHINERY:
            return Location(frame.path, frame.line, source=frame.source)
    return None


def _test_in(frames: Sequence[Frame]) -> str:
    for frame in frames:
        if frame.function.startswith("test") and owner_of(frame.path) is not Owner.MACHINERY:
            return f"{frame.path.rpartition('/')[2]}::{frame.function}"
    return ""


def _describe(frame: Frame) -> str:
    place = f"{frame.path}:{frame.line}{f' in {frame.function}' if frame.function else ''}"
    return f"{place}\n    {frame.source}" if frame.source else place
