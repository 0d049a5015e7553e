"""Finds a running call in the program's source, and where its variables were set."""

import ast
import functools
import inspect
import linecache
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import executing

from rankwise.sanitize.guesses.scopes import UNKNOWN, evaluate, read_variable

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_Scope = _Function | ast.Module
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_LONGEST_SOURCE = 20_000
_MOST_REMEMBERED = 256
_SELF = ("self", "cls")

Loop = ast.For | ast.comprehension


@dataclass(frozen=True, slots=True)
class Parameter:
    name: str
    position: int | None
    """Among the caller's positional arguments; -1 is the object of a method call."""
    of_method: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class CallSource:
    """A call is given the same one while its torch names mean the same, so it can be the key of a cache."""

    call: ast.Call
    enclosing: tuple[ast.AST, ...]
    """From the call's parent out to its function or module."""
    torch_names: Mapping[str, str]
    """What torch calls the functions, classes and modules of its own that the variables here stand for."""

    def name_of(self, node: ast.expr) -> str:
        """`cat` for `torch.cat`, and also for `join` after `from torch import cat as join`."""
        if isinstance(node, ast.Name):
            return self.torch_names.get(node.id, node.id)
        return node.attr if isinstance(node, ast.Attribute) else ""

    def is_torchs(self, node: ast.expr) -> bool:
        """Whether a name, or an attribute of one, is a part of torch and no value of the program's."""
        while isinstance(node, ast.Attribute):
            node = node.value
        return isinstance(node, ast.Name) and node.id in self.torch_names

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

    def argument_for(self, wanted: Parameter) -> ast.expr | Parameter | None:
        """What the call gives its callee's parameter. A wrapper's `*args` gives one of its own."""
        position, given = wanted.position, self.call.args
        names_its_object = bool(given) and isinstance(given[0], ast.Name) and given[0].id in _SELF
        if position is not None and wanted.of_method and names_its_object:
            position += 1
        if (found := self.argument(position, wanted.name)) is not None:
            return found
        function = self.enclosing[-1]
        if not isinstance(function, _Function) or function.args.vararg is None:
            return None
        match given:
            case [*ahead, ast.Starred(value=ast.Name(id=function.args.vararg.arg))]:
                if position is None:
                    return wanted
                own = _positional_names(function)
                has_self = bool(own) and own[0] in _SELF
                return replace(wanted, position=len(own) - has_self + position - len(ahead))
        return None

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
        for node in self.scope:
            if isinstance(node, ast.Assign) and node.targets == [last]:
                return node
            if isinstance(node, ast.AnnAssign) and node.target is last and node.value is not None:
                return ast.copy_location(ast.Assign([last], node.value), node)
        return None

    @property
    def scope(self) -> list[ast.AST]:
        """Every node of the call's function or module."""
        return _walk(self.enclosing[-1])

    def mentions(self, name: str) -> list[ast.Name]:
        return _mentions(self.enclosing[-1]).get(name, [])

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
        names = _positional_names(function)
        if name in names:
            is_method = names[0] in _SELF
            return Parameter(name, names.index(name) - is_method, is_method)
        if any(argument.arg == name for argument in function.args.kwonlyargs):
            return Parameter(name, None)
        return None


def _positional_names(function: _Function) -> list[str]:
    return [argument.arg for argument in (*function.args.posonlyargs, *function.args.args)]


def names_in(node: ast.AST) -> set[str]:
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}


def find_call(frame: FrameType) -> CallSource | None:
    """The call that the frame is making. None without source, or if its arguments are not the callee's."""
    if len(linecache.getlines(frame.f_code.co_filename)) > _LONGEST_SOURCE and not _cut_out(frame.f_code):
        return None
    call = _Source.executing(frame).node
    if not isinstance(call, ast.Call) or _reorders_arguments(call, frame):
        return None
    return _source_of(call, _torch_names(_enclosing(call)[-1], frame))


@functools.lru_cache(maxsize=_MOST_REMEMBERED)
def _source_of(call: ast.Call, torch_names: tuple[tuple[str, str], ...]) -> CallSource:
    return CallSource(call, _enclosing(call), dict(torch_names))


def _enclosing(call: Any) -> tuple[ast.AST, ...]:
    enclosing = [call.parent]
    while not isinstance(enclosing[-1], _Scope):
        enclosing.append(enclosing[-1].parent)
    return tuple(enclosing)


def _reorders_arguments(call: ast.Call, frame: FrameType) -> bool:
    """These have no frame between the call and the callee: `list(map(f, x))`, and `partial(f, x)(y)`."""
    function = evaluate(call.func, frame)
    if type(function) is functools.partial:
        return bool(function.args)
    return function is UNKNOWN and isinstance(call.func, ast.Name)


def _torch_names(scope: ast.AST, frame: FrameType) -> tuple[tuple[str, str], ...]:
    found = []
    for name in _mentions(scope):
        value: Any = read_variable(frame, name)
        kind = type(value)  # isinstance() would wake lazy modules and proxies.
        if issubclass(kind, ModuleType):
            home = value.__name__
        elif issubclass(kind, FunctionType | BuiltinFunctionType | type):
            home = value.__module__
        else:
            continue
        if str(home).partition(".")[0] == "torch":
            found.append((name, str(value.__name__)))
    return tuple(found)


@functools.lru_cache(maxsize=64)
def _walk(scope: ast.AST) -> list[ast.AST]:
    return list(ast.walk(scope))


@functools.lru_cache(maxsize=64)
def _mentions(scope: ast.AST) -> dict[str, list[ast.Name]]:
    found: dict[str, list[ast.Name]] = {}
    for node in _walk(scope):
        if isinstance(node, ast.Name):
            found.setdefault(node.id, []).append(node)
    return found


class _Source(executing.Source):
    """Parses only the running function, since a long test file takes longer to parse than a test to run."""

    def __init__(self, filename: str, lines: Sequence[str]) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Parsing repeats the file's own syntax warnings.
            super().__init__(filename, lines)

    @classmethod
    def for_frame(cls, frame: FrameType, use_cache: bool = True) -> executing.Source:
        return _cut_out(frame.f_code) or super().for_frame(frame, use_cache)


@functools.lru_cache(maxsize=64)
def _cut_out(code: CodeType) -> executing.Source | None:
    """A function alone, at its own lines and columns. Python 3.10 has no columns and needs the whole file."""
    lines = linecache.getlines(code.co_filename)
    first = code.co_firstlineno - 1
    is_named_function = code.co_flags & inspect.CO_OPTIMIZED and not code.co_name.startswith("<")
    if sys.version_info < (3, 11) or not is_named_function or first >= len(lines):
        return None
    indent = _indent(lines[first])
    end = max(line or 0 for _, _, line in code.co_lines())
    while end < len(lines) and (not lines[end].strip() or _indent(lines[end]) > indent):
        end += 1
    head = "\n" * (first - 1) + "if 1:\n" if indent and first else "\n" * first
    source = _Source(code.co_filename, [head, *lines[first:end]])
    return source if source.tree else None


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
