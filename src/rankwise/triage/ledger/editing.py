"""Changes `known-failures.toml` by lines, so that everything else in it stays as its authors left it."""

import codecs
from collections.abc import Collection, Sequence

import msgspec
import tomlkit
from msgspec.structs import replace

from rankwise.config.tables import MAX_TOML_BYTES
from rankwise.support.errors import UsageError
from rankwise.support.files import read_text, write_atomically
from rankwise.triage.ledger.entry import Entry
from rankwise.triage.ledger.file import TABLE, Ledger, Listing, parse_ledger


def with_entries(ledger: Ledger, entries: Sequence[Entry]) -> str:
    """The ledger's text with these entries at its end."""
    text = _text_of(ledger).rstrip("\n")
    changed = "\n\n".join(filter(None, [text, *(_format(entry) for entry in entries)])) + "\n"
    return _checked(changed, ledger, [*ledger.entries, *entries])


def without_listings(ledger: Ledger, listings: Collection[Listing]) -> str:
    """The ledger's text without these names, and without the entries that have no name left."""
    lines = _text_of(ledger).split("\n")
    starts = [ledger.location_of(number).line - 1 for number in range(len(ledger.entries))]
    kept, expected = lines[: starts[0]], []
    for number, (start, end) in enumerate(zip(starts, [*starts[1:], len(lines)], strict=True)):
        entry = ledger.entries[number]
        tests = tuple(test for test in entry.tests if Listing(number, test) not in listings)
        expected += [replace(entry, tests=tests)] if tests else []
        kept += lines[start:end] if tests == entry.tests else _reduced(lines[start:end], tests, kept)
    return _checked("\n".join(kept), ledger, expected)


def save(ledger: Ledger, text: str) -> None:
    """With the line ends and the byte order mark that the file had."""
    old = ledger.path.read_bytes() if ledger.path.exists() else b""
    data = text.replace("\n", "\r\n" if b"\r\n" in old else "\n").encode()
    write_atomically(ledger.path, codecs.BOM_UTF8 * old.startswith(codecs.BOM_UTF8) + data)


def _text_of(ledger: Ledger) -> str:
    return read_text(ledger.path, max_bytes=MAX_TOML_BYTES) if ledger.path.exists() else ""


def _format(entry: Entry) -> str:
    table = tomlkit.table()
    for key, value in msgspec.structs.asdict(entry).items():
        if isinstance(value, tuple) and value:
            names = tomlkit.array()
            names.extend(value)
            table[key] = names.multiline(key == "tests" and len(value) > 1)
        elif key == "match" and "\\" in value and "'" not in value and value.isprintable():
            table[key] = tomlkit.string(value, literal=True)
        elif value:
            table[key] = value
    return f"[[{TABLE}]]\n{tomlkit.dumps(table)}".rstrip("\n")


def _reduced(lines: list[str], tests: tuple[str, ...], before: list[str]) -> list[str]:
    """The comments after an entry's last key are the next entry's, so they stay."""
    end = len(lines)
    while end and (not lines[end - 1].strip() or lines[end - 1].lstrip().startswith("#")):
        end -= 1
    if not tests:
        follows_gap = not before or not before[-1].strip()
        return lines[end + (follows_gap and lines[end : end + 1] == [""] and end + 1 < len(lines)) :]
    try:
        table = tomlkit.parse("\n".join(lines[1:end]))
    except tomlkit.exceptions.TOMLKitError:
        return lines
    for key, names in table.items():
        if key.strip().lower() == "tests":
            for index in reversed([index for index, name in enumerate(names) if name.strip() not in tests]):
                del names[index]
    return [lines[0], *tomlkit.dumps(table).split("\n"), *lines[end:]]


def _checked(text: str, ledger: Ledger, expected: Sequence[Entry]) -> str:
    try:
        if list(parse_ledger(text, ledger.path).entries) == list(expected):
            return text
    except UsageError:
        pass
    raise UsageError(
        f"cannot edit {ledger.path} safely; start each entry with [[{TABLE}]] on a line of its own"
    )
