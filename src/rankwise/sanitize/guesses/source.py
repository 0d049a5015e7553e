"""Finds a running call in the program's source, and where its variables were set."""

import ast
import functools
import inspect
import linecache
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_LONGEST_SOURCE = 20_000

Loop = ast.For | ast.comprehension


@dataclass(frozen=True, slots=True)
class Parameter:
    name: str
    position: int | None
    """Among the caller's positional arguments; -1 is the object of a method call."""


@dataclass(frozen=True, slots=True)
class CallSource:
    call: ast.Call
    enclosing: tuple[ast.AST, ...]
    """From the call's parent out to its function or module."""

    @property
    def is_statement(self) -> bool:
        return isinstance(self.enclosing[0], ast.Expr)

    def argument(self, position: int | None, *names: str) -> ast.expr | None:
        if position == -1:
            return self.call.func.value if isinstance(self.call.func, ast.Attribute) else None
        if position is not None and position < len(self.call.args):
            starred = any(isinstance(argument, ast.Starred) for argument in self.call.args[: position + 1])
            return None if starred else self.call.args[position]
        return next((keyword.value for keyword in self.call.keywords if keyword.arg in names), None)

    def binding(self, name: str, before: int) -> ast.Assign | Loop | Parameter | None:
        """What last set a variable above line `before`, going by the text."""
        loop = next((loop for loop in self._loops() if name in names_in(loop.target)), None)
        stores = [
            node for node in self.mentions(name) if isinstance(node.ctx, ast.Store) and node.lineno < before
        ]
        last = max(stores, key=lambda node: node.lineno, default=None)
        if loop is not None and (last is None or last.lineno <= loop.target.lineno):
            return loop
        if last is None:
            return self._parameter(name)
        assignments = (node for node in self.scope if isinstance(node, ast.Assign))
        return next((node for node in assignments if node.targets == [last]), None)

    @property
    def scope(self) -> list[ast.AST]:
        """Every node of the call's function or module."""
        return _walk(self.enclosing[-1])

    def mentions(self, name: str) -> list[ast.Name]:
        return [node for node in self.scope if isinstance(node, ast.Name) and node.id == name]

    def _loops(self) -> Iterator[Loop]:
        for node in self.enclosing:
            if isinstance(node, ast.For):
                yield node
            elif isinstance(node, _Comprehension):
                yield from node.generators

    def _parameter(self, name: str) -> Parameter | None:
        function = self.enclosing[-1]
        if not isinstance(function, _Function):
            return None
        names = [argument.arg for argument in (*function.args.posonlyargs, *function.args.args)]
        if name in names:
            return Parameter(name, names.index(name) - (names[0] in ("self", "cls")))
        return (
            Parameter(name, None)
            if any(argument.arg == name for argument in function.args.kwonlyargs)
            else None
        )


def names_in(node: ast.AST) -> set[str]:
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}


def callee(call: ast.Call) -> str:
    return call.func.attr if isinstance(call.func, ast.Attribute) else getattr(call.func, "id", "")


def find_call(code: CodeType, line: int, function: str) -> CallSource | None:
    """The one call of `function` that spans the line. None if there is no source, or it is not clear."""
    found = [
        CallSource(node, enclosing)
        for node, enclosing in _spanning(_parse(code), line, ())
        if isinstance(node, ast.Call) and callee(node) == function
    ]
    return found[0] if len(found) == 1 else None


def _spanning(
    node: ast.AST, line: int, enclosing: tuple[ast.AST, ...]
) -> Iterator[tuple[ast.AST, tuple[ast.AST, ...]]]:
    yield node, enclosing
    inner = (node,) if isinstance(node, _Function) else (node, *enclosing)
    for child in ast.iter_child_nodes(node):
        if getattr(child, "lineno", line) <= line <= (getattr(child, "end_lineno", None) or line):
            yield from _spanning(child, line, inner)


@functools.lru_cache(maxsize=64)
def _walk(scope: ast.AST) -> list[ast.AST]:
    return list(ast.walk(scope))


@functools.lru_cache(maxsize=64)
def _parse(code: CodeType) -> ast.AST:
    """Only the function if it can be cut out, since a long test file takes longer to parse than a test."""
    lines = linecache.getlines(code.co_filename)
    first = code.co_firstlineno - 1
    if code.co_flags & inspect.CO_OPTIMIZED and not code.co_name.startswith("<") and first < len(lines):
        last = max(line or 0 for _, _, line in code.co_lines())
        indent = _indent(lines[first])
        ends = (n for n in range(last, len(lines)) if lines[n].strip() and _indent(lines[n]) <= indent)
        head = "\n" * (first - 1) + "if 1:\n" if indent else "\n" * first
        if tree := _parse_text(head + "".join(lines[first : next(ends, len(lines))])):
            return tree
    return (_parse_text("".join(lines)) if len(lines) < _LONGEST_SOURCE else None) or ast.Module([], [])


@functools.lru_cache(maxsize=16)
def _parse_text(text: str) -> ast.AST | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return None


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
