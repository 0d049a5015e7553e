"""Reads other projects' lists of failing tests: `Cases:` lists, skip lists and disabled tests."""

import ast
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

import msgspec

from rankwise.support.errors import UsageError
from rankwise.support.files import read_text
from rankwise.triage.causes import Weight
from rankwise.triage.ledger.entry import Entry
from rankwise.triage.names import from_class_name, from_unittest
from rankwise.triage.readers.scanner import Scanner
from rankwise.triage.upkeep.listing import match_for

MAX_LIST_BYTES = 8 * 2**20

_CASES_HEADING = re.compile(r"^[ \t#*>]*cases[ *]*:[ *]*$", re.IGNORECASE | re.MULTILINE)
_CASE = re.compile(r"[\w -]+,\s*([\w.-]*)\s*,\s*([\w.-]+(?:\[.*\])?)")
_NODE_ID = re.compile(r"([^\s\[]+::[^\s\[]+(?:\[.*?\])?)(?: [\[(].*)?")
_DEVICES_OF_PLATFORMS = {"xpu": "xpu", "rocm": "cuda", "cuda": "cuda", "mps": "mps"}

_DisabledTests = dict[str, tuple[int | str, str, list[str]]]


def read_list(path: Path) -> list[Entry]:
    """Entries whose `issue` and `match` are empty where the list does not give them."""
    text = read_text(path, max_bytes=MAX_LIST_BYTES)
    if _CASES_HEADING.search(text) and path.suffix.lower() != ".py":
        entries = list(_from_cases(text, path))
    else:
        entries = _from_disabled_tests(text, path) or list(_from_skip_list(text, path))
    if not entries:
        raise UsageError(
            f"found no tests in {path}; give a `Cases:` list, a skip list or disabled tests as JSON"
        )
    return entries


def _from_cases(text: str, path: Path) -> Iterator[Entry]:
    tests: dict[str, None] = {}
    in_list = False
    for number, raw in enumerate(text.split("\n"), 1):
        line = raw.strip().lstrip("-* ").strip("`").strip()
        if _CASES_HEADING.match(raw):
            in_list = True
        elif not in_list or not line or line.startswith("~~"):
            continue
        elif found := _NODE_ID.fullmatch(line):
            tests[found[1]] = None
        elif found := _CASE.fullmatch(line):
            # A file that cannot be collected has its module where a test's name would be.
            tests[from_class_name(found[1], found[2]) if found[1] else from_class_name(found[2], "")] = None
        elif line.count(",") > 1 and " " not in line.replace(", ", ","):
            raise UsageError(f"{path}:{number}: write a case as category,dotted.module.Class,test")
        else:
            in_list = False
    causes = [cause for cause in Scanner().feed_text(text).causes() if cause.weight >= Weight.TIMEOUT]
    if tests:
        yield Entry(tests=tuple(tests), issue="", match=match_for(causes[0]) if len(causes) == 1 else "")


def _from_disabled_tests(text: str, path: Path) -> list[Entry]:
    try:
        disabled = msgspec.json.decode(text, type=_DisabledTests)
    except (msgspec.DecodeError, RecursionError) as error:
        if path.suffix.lower() == ".json" and '.py"' not in text:
            raise UsageError(f"{path} is not a list of disabled tests: {error}") from error
        return []
    entries = []
    for name, (number, url, platforms) in disabled.items():
        devices = {_DEVICES_OF_PLATFORMS.get(platform.strip().lower(), "") for platform in platforms}
        entries.append(
            Entry(
                tests=(from_unittest(" ".join(name.split())),),
                issue=url.strip() or str(number),
                match="",
                devices=() if "" in devices else tuple(sorted(devices)),
                flaky=True,
                reason=f"disabled on {', '.join(platforms)}" if platforms else "",
            )
        )
    return entries


def _from_skip_list(text: str, path: Path) -> Iterator[Entry]:
    """Parsed, never run. `None` for a file skips nothing, and a name skips every test that contains it."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text.strip() if text.lstrip().startswith("{") else text)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise UsageError(f"{path} is not a `Cases:` list, a skip list or disabled tests: {error}") from error
    for node in ast.walk(tree):
        if isinstance(node, ast.Dict) and any(_string(key).endswith(".py") for key in node.keys):
            for key, value in zip(node.keys, node.values, strict=True):
                file = re.sub(r"^(?:\.\.?/)+", "", _string(key))
                names = _names(value, path, is_readable=bool(file))
                if names:
                    yield Entry(
                        tests=tuple(dict.fromkeys(f"{file}::*{name}*" for name in names)), issue="", match=""
                    )


def _names(node: ast.expr, path: Path, *, is_readable: bool) -> list[str]:
    is_none = isinstance(node, ast.Constant) and node.value is None
    parts = node.elts if isinstance(node, ast.Tuple | ast.List | ast.Set) else [] if is_none else [node]
    names = [_string(part) for part in parts]
    if not is_readable or not all(names):
        raise UsageError(
            f"{path}:{node.lineno}: a skip list is read, not run, so it may hold only strings and None"
        )
    return names


def _string(node: ast.expr | None) -> str:
    return node.value.strip() if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""
