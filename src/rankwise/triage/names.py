"""One spelling for the name of a test, the pytest node id, whichever tool reported it."""

import fnmatch
import functools
import re
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from rankwise.triage.literals import LiteralIndex

Value = TypeVar("Value")

_EDGE = "\0"
_UNITTEST_NAME = re.compile(r"(\S+) \(([\w.]+)\)")


def from_class_name(class_name: str, name: str, file: str = "") -> str:
    """The node id for JUnit's `pkg.test_mod.TestClass`, in which only a class starts with a capital."""
    parts = [part for part in class_name.split(".") if part and part != "__main__"]
    classes: list[str] = []
    while parts and parts[-1].lstrip("_")[:1].isupper():
        classes.insert(0, parts.pop())
    path = f"{'/'.join(parts)}.py" if parts else file
    return "::".join(filter(None, (path, *classes, name)))


def from_unittest(text: str) -> str:
    """The node id for `test_x (pkg.mod.Class)`. Other text is returned as it is."""
    match = _UNITTEST_NAME.fullmatch(text)
    if match is None:
        return text
    name, owner = match.groups()
    return from_class_name(owner.removesuffix(f".{name}"), name)


def without_parameters(test: str) -> str:
    return test.partition("[")[0]


def function_of(test: str) -> str:
    return without_parameters(test).rpartition("::")[2]


def title_of(test: str) -> str:
    """`Class.test[parameters]`, as pytest heads the report of a failure."""
    path, bracket, parameters = test.partition("[")
    inner = path.partition("::")[2] if file_of(test) else path
    return f"{(inner or path).replace('::', '.')}{bracket}{parameters}"


def file_of(test: str) -> str:
    """Empty when the tool did not say which file holds the test."""
    first = without_parameters(test).partition("::")[0]
    return first if first.endswith(".py") else ""


class NameSet:
    """Test names, in which one name stands for another that only has more of the path before it."""

    def __init__(self, tests: Iterable[str]) -> None:
        self._tests = set(tests)

    @functools.cached_property
    def _by_ending(self) -> dict[str, str]:
        return {ending: test for test in sorted(self._tests) for ending in _endings(test)}

    def find(self, test: str) -> str | None:
        if test in self._tests:
            return test
        shorter = (ending for ending in _endings(test) if ending in self._tests)
        return next(shorter, None) or self._by_ending.get(test)


def _endings(test: str) -> Iterator[str]:
    """The name without one folder after another, and then without its file."""
    path = file_of(test)
    yield from (test[slash.end() :] for slash in re.finditer("/", path))
    if path and test != path:
        yield test[len(path) + 2 :]


class Pattern:
    """A node id or a whole part of one (a folder, file, class or function), with `*` and `?` as wildcards."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._whole = text.strip().removeprefix("./").rstrip("/")

    def literals(self, *, with_file: bool) -> list[str]:
        """What every name that matches holds. Its folders may be left out, and by some tools its file."""
        path = file_of(self._whole)
        needed = self._whole
        if path and with_file:
            needed = self._whole[path.rfind("/") + 1 :]
        elif path and path != self._whole:
            needed = self._whole[len(path) + 2 :]
        return re.split(r"[*?]", _marked(needed))

    def matches(self, test: str) -> bool:
        marked = _marked(test)
        if self._anywhere.match(marked):
            return True
        return any(ending.match(marked) for ending in self._shortened(bool(file_of(test))))

    @functools.cached_property
    def _anywhere(self) -> re.Pattern[str]:
        return _compile(f"*{_marked(self._whole)}*")

    def _shortened(self, test_has_file: bool) -> Iterator[re.Pattern[str]]:
        """For a run that started in a folder further down, or that names no files."""
        for ending in _endings(self._whole):
            has_file = bool(file_of(ending))
            if has_file == test_has_file and ending[0] not in "*?":
                yield _compile(f"{_marked(ending)}*")


class PatternIndex(Generic[Value]):
    """Finds the patterns that match a test without trying them all."""

    def __init__(self, items: Iterable[tuple[Pattern, Value]]) -> None:
        self._items = list(items)
        self._indexes: dict[bool, LiteralIndex] = {}

    def matching(self, test: str) -> list[tuple[Pattern, Value]]:
        index = self._index(with_file=bool(file_of(test)))
        candidates = [self._items[number] for number in index.filed_under(_marked(test)) + index.unfiled]
        return [(pattern, value) for pattern, value in candidates if pattern.matches(test)]

    def _index(self, *, with_file: bool) -> LiteralIndex:
        if with_file not in self._indexes:
            literals = (pattern.literals(with_file=with_file) for pattern, _ in self._items)
            self._indexes[with_file] = LiteralIndex(literals)
        return self._indexes[with_file]


def _marked(name: str) -> str:
    inner = name.replace("::", _EDGE).replace("/", _EDGE).replace("[", f"{_EDGE}[")
    return f"{_EDGE}{inner}{_EDGE}"


@functools.lru_cache(maxsize=32768)
def _compile(glob: str) -> re.Pattern[str]:
    # Brackets hold a test's parameters, so they are not a character class.
    return re.compile(fnmatch.translate(glob.replace("[", "[[]")))
