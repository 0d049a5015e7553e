"""Checks and fixes one file."""

import difflib
import os
import sys
from pathlib import Path
from typing import NamedTuple

from rankwise.lint import project
from rankwise.lint.editing import header
from rankwise.lint.editing.fixes import Fix, apply_edits
from rankwise.lint.flags import Context, Flag
from rankwise.lint.options import SYNTAX_ERROR, UNREADABLE_FILE, Options
from rankwise.lint.results import FileResult, LintFinding, Mode, failure
from rankwise.lint.syntax.source import LINE_END, SourceError, decode, read_bytes
from rankwise.lint.syntax.tree import Node, Tree, python_error
from rankwise.lint.weighing.analysis import find_flags
from rankwise.records.finding import Location
from rankwise.support.errors import UsageError
from rankwise.support.files import write_atomically

MAX_PASSES = 6
MAX_SHOWN_SOURCE = 300
_RECURSION_LIMIT = 5000


class _Pass(NamedTuple):
    context: Context
    flags: list[Flag]


class _FixError(Exception):
    """The fixes are dropped, and the file stays as it is."""


def lint_file(path: Path, options: Options, mode: Mode) -> FileResult:
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, _RECURSION_LIMIT))  # libcst takes several frames for each level.
    try:
        return _lint_file(path, options, mode)
    except SourceError as error:
        found = failure(path, SYNTAX_ERROR, f"cannot check the file: {error}", error.line, error.column)
    except RecursionError:
        found = failure(path, SYNTAX_ERROR, "cannot check the file: it is nested too deeply")
    except Exception as error:  # One file's fault must not stop the others, nor pass as clean.
        found = failure(path, UNREADABLE_FILE, f"the linter failed on this file: {error!r}")
    finally:
        sys.setrecursionlimit(limit)
    return FileResult(path=str(path), findings=(found,), parsed=True)


def _lint_file(path: Path, options: Options, mode: Mode) -> FileResult:
    data = read_bytes(path)
    source = decode(data)
    first = _analyse(Tree(source.text, path), options)
    if mode is Mode.CHECK or not _fixes(first):
        return FileResult(path=str(path), findings=_findings(first), parsed=True)
    try:
        if source.text.encode(source.encoding) != data:
            raise _FixError(f"its bytes would change on the way through {source.encoding}")
        last, fixed = _fix_all(first)
        new_data = last.context.tree.text.encode(source.encoding)
        new_module = _new_module(last.context)
        if mode is Mode.DIFF:
            return FileResult(
                path=str(path),
                findings=_findings(first),
                fixed=fixed,
                diff=diff_of(path, data, new_data),
                parsed=True,
                needs_new_module=new_module is not None,
            )
        if new_module and not new_module.exists():
            write_atomically(new_module, header.shared_module(options))  # First, so that no import dangles.
        _write(path, data, new_data)
    except (_FixError, UsageError, UnicodeEncodeError) as error:
        found = failure(path, UNREADABLE_FILE, f"the file is left as it was: {error}")
        return FileResult(path=str(path), findings=(found, *_findings(first)), parsed=True)
    return FileResult(path=str(path), findings=_findings(last), fixed=fixed, parsed=True)


def _new_module(context: Context) -> Path | None:
    """The module for the shared constant, if the fixed file imports it and the project did not have it."""
    shared = context.options.shared_constant
    return shared.new_module if shared and shared.statement in context.tree.text else None


def _analyse(tree: Tree, options: Options) -> _Pass:
    context = Context(tree, options)
    return _Pass(context, find_flags(context, options.codes_for(tree.path)))


def _fixes(current: _Pass) -> list[Fix]:
    """One for each finding that can be fixed, so a fix that two findings share is listed twice."""
    fixes = (flag.fix for flag in current.flags if flag.fix and not flag.fix.obstacle)
    return [fix for fix in fixes if not fix.doubt or current.context.options.unsafe_fixes]


def _fix_all(current: _Pass) -> tuple[_Pass, int]:
    """Fix until nothing is left to fix, so that a second run changes nothing."""
    options, original = current.context.options, current.context.tree
    if _lines(original.module.code) != _lines(original.text):
        raise _FixError("libcst does not reproduce its layout")
    unused_before = header.unused_imports(original)
    fixed = 0
    for _ in range(MAX_PASSES):
        if not (fixes := _fixes(current)):
            return current, fixed
        fixed += len(fixes)
        edits = [
            *header.header_edits(current.context.vocabulary, fixes),
            *(e for f in fixes for e in f.edits),
        ]
        tree = _reparse(current.context.tree, apply_edits(current.context.tree.text, edits))
        unused = header.unused_imports(tree) - unused_before
        unused = {name for name in unused if not project.may_be_imported(name, tree.path, options)}
        if removals := list(header.import_removals(tree, unused)):
            tree = _reparse(tree, apply_edits(tree.text, removals))
        current = _analyse(tree, options)
    raise _FixError("its fixes do not settle")


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in LINE_END.split(text.rstrip())]


def _reparse(old: Tree, text: str) -> Tree:
    try:
        if (error := python_error(text)) and not python_error(old.text):
            raise SourceError(error.msg)
        return Tree(text, old.path)
    except SourceError as error:
        raise _FixError(f"the fixed text would not parse ({error})") from error


def _write(path: Path, old: bytes, new: bytes) -> None:
    if not os.access(path, os.W_OK):
        raise _FixError("it is read-only")
    if read_bytes(path) != old:
        raise _FixError("it changed while it was being checked")
    write_atomically(path, new)


def diff_of(path: Path, old: bytes, new: bytes) -> bytes:
    name = os.fsencode(path)
    lines = difflib.diff_bytes(
        difflib.unified_diff, old.splitlines(True), new.splitlines(True), name if old else b"/dev/null", name
    )
    no_end = b"\n\\ No newline at end of file\n"
    return b"".join(line if line.endswith((b"\n", b"\r")) else line + no_end for line in lines)


def _findings(current: _Pass) -> tuple[LintFinding, ...]:
    findings = [_finding(current.context.tree, flag) for flag in current.flags]
    return tuple(
        sorted(findings, key=lambda each: (each.locations[0].line, each.locations[0].column, each.code))
    )


def _finding(tree: Tree, flag: Flag) -> LintFinding:
    fix = flag.fix
    reason = fix and (fix.obstacle or fix.doubt)
    return LintFinding(
        code=flag.code,
        severity=flag.severity,
        message=flag.message,
        hint=f"{flag.hint} Not fixed: {reason}." if reason else flag.hint,
        locations=tuple(_location(tree, node) for node in (flag.anchor or flag.node, flag.related) if node),
        fix=None if fix is None or fix.obstacle else "unsafe" if fix.doubt else "safe",
    )


def _location(tree: Tree, node: Node) -> Location:
    start = tree.position(node).start
    source = tree.line(start.line).strip()[:MAX_SHOWN_SOURCE]
    return Location(str(tree.path), start.line, column=start.column + 1, source=source)
