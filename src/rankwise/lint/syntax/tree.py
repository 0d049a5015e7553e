"""A parsed file, indexed once for all the rules: parents, names, values and positions."""

import ast
import dataclasses
import functools
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar, cast

import libcst as cst
from libcst import metadata

from rankwise.lint.syntax.source import LINE_END, SourceError

Node = cst.CSTNode
Kind = TypeVar("Kind", bound=Node)

MAX_DEPTH = 150
_MAX_PARSED_DEPTH = 1000
"""Some Pythons parse a sum so long that it overflows libcst's stack."""
MAX_HOPS = 8
"""How many assignments or calls are followed from one name."""

_PUNCTUATION = frozenset(
    {"lpar", "rpar", "lbracket", "rbracket", "lbrace", "rbrace", "dot", "comma", "colon", "semicolon"}
)


class Tree:
    def __init__(self, text: str, path: Path) -> None:
        self.text = text
        self.path = path
        self.module = _parse(text)
        self._wrapper = metadata.MetadataWrapper(self.module, unsafe_skip_copy=True)
        self._parents: dict[Node, Node] = {}
        self._by_kind: dict[type[Node], list[Node]] = defaultdict(list)
        self._qualified: dict[Node, str] = {}
        self._index(self.module, 0)

    def _index(self, node: Node, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise SourceError(f"it is nested more than {MAX_DEPTH} levels deep")
        self._by_kind[type(node)].append(node)
        for child in children(node):
            self._parents[child] = node
            # Each `elif` is a child of the branch before it, and long chains are ordinary code.
            is_elif = isinstance(node, cst.If) and child is node.orelse
            self._index(child, depth if is_elif else depth + 1)

    def all(self, kind: type[Kind]) -> Sequence[Kind]:
        return cast("list[Kind]", self._by_kind[kind])

    def parent(self, node: Node) -> Node:
        """The module is its own parent."""
        return self._parents.get(node, self.module)

    def ancestors(self, node: Node) -> Iterator[Node]:
        while node is not self.module:
            node = self._parents[node]
            yield node

    def enclosing(self, node: Node, kind: type[Kind]) -> Kind | None:
        return next((above for above in self.ancestors(node) if isinstance(above, kind)), None)

    def statement(self, node: Node) -> Node:
        """The smallest statement that holds the node."""
        kinds = (cst.BaseSmallStatement, cst.BaseStatement)
        return next((above for above in (node, *self.ancestors(node)) if isinstance(above, kinds)), node)

    def call_of(self, node: Node) -> cst.Call | None:
        """The call in which the node is the function."""
        parent = self.parent(node)
        return parent if isinstance(parent, cst.Call) and parent.func is node else None

    @functools.cached_property
    def _scopes(self) -> Mapping[Node, metadata.Scope | None]:
        return self._wrapper.resolve(metadata.ScopeProvider)

    def bindings(self, name: str, at: Node) -> set[metadata.BaseAssignment]:
        """Everything that the name may mean at a place."""
        scopes = (self._scopes.get(node) for node in (at, *self.ancestors(at)))
        scope = self._scopes.get(at) or next(filter(None, scopes))
        return scope[name]

    def definitions(self, name: cst.Name) -> list[Node]:
        """The targets, parameters, imports, functions and classes that bind a name."""
        bindings = self.bindings(name.value, name)
        return [binding.node for binding in bindings if isinstance(binding, metadata.Assignment)]

    def references(self, name: cst.Name) -> list[Node]:
        """The reads of what this name binds."""
        parent = self.parent(name)
        is_header = isinstance(parent, cst.FunctionDef | cst.ClassDef)
        bindings = self.bindings(name.value, parent if is_header else name)
        reads = dict.fromkeys(access.node for binding in bindings for access in binding.references)
        return [read for read in reads if read in self._parents]

    def values(self, node: Node) -> list[cst.BaseExpression | None]:
        """What is assigned to a variable or an attribute in this file; None for what cannot be seen."""
        if isinstance(node, cst.Name):
            return [self._assigned(target) for target in self.definitions(node)]
        return list(self._attribute_values.get(dotted(node), ()))

    def value(self, node: Node) -> cst.BaseExpression | None:
        """The value of a variable that is assigned only once."""
        values = self.values(node)
        return values[0] if len(values) == 1 else None

    def is_variable(self, node: Node) -> bool:
        """After `sync = torch.cuda.synchronize`, the assignment is what is reported and fixed, not `sync`."""
        return isinstance(node, cst.Name) and any(self.values(node))

    def _assigned(self, target: Node) -> cst.BaseExpression | None:
        parent = self.parent(target)
        if isinstance(parent, cst.AssignTarget):
            parent = self.parent(parent)
        return parent.value if isinstance(parent, cst.Assign | cst.AnnAssign | cst.NamedExpr) else None

    @functools.cached_property
    def _attribute_values(self) -> dict[str, list[cst.BaseExpression]]:
        values = defaultdict(list)
        for target, value in self.assignments:
            if isinstance(target, cst.Attribute) and (name := dotted(target)):
                values[name].append(value)
        return values

    @functools.cached_property
    def assignments(self) -> list[tuple[cst.BaseExpression, cst.BaseExpression]]:
        """Each target with its value."""
        plain = [(target.target, each.value) for each in self.all(cst.Assign) for target in each.targets]
        return [*plain, *((each.target, each.value) for each in self.all(cst.AnnAssign) if each.value)]

    def qualified(self, node: Node) -> str:
        """The imported name that an expression stands for, such as `torch.cuda.Stream`, or ""."""
        if node not in self._qualified:
            self._qualified[node] = ""  # Ends a cycle of aliases.
            if isinstance(node, cst.Name):
                self._qualified[node] = self.imported_as(node.value, node) if self.is_read(node) else ""
            elif isinstance(node, cst.Attribute) and (owner := self.qualified(node.value)):
                self._qualified[node] = f"{owner}.{node.attr.value}"
        return self._qualified[node]

    def called(self, call: cst.Call) -> str:
        """The function's own name, whatever it was imported as."""
        return self.qualified(call.func).rpartition(".")[2] or last_name(call.func)

    def imported_as(self, name: str, at: Node) -> str:
        meanings = set()
        for binding in self.bindings(name, at):
            if isinstance(binding, metadata.ImportAssignment):
                meanings |= {found.name for found in binding.get_qualified_names_for(name)}
            elif isinstance(binding, metadata.Assignment):
                value = self._assigned(binding.node)
                if dotted(value) != "None":  # The stand-in for an optional import.
                    meanings.add((_loaded_module(value) or self.qualified(value)) if value else "")
        return meanings.pop() if len(meanings) == 1 else ""

    def is_read(self, name: cst.Name) -> bool:
        """False for a keyword, an attribute's own name, and a name that is being bound."""
        parent = self.parent(name)
        if isinstance(parent, cst.Attribute) and parent.attr is name:
            return False
        if any(getattr(parent, field, None) is name for field in ("keyword", "name", "target")):
            return False
        return not isinstance(self.statement(name), cst.Import | cst.ImportFrom)

    @functools.cached_property
    def imported(self) -> list[tuple[cst.BaseExpression, str]]:
        """Each whole dotted expression that starts with an imported name, and what it stands for."""
        bound = {bound_name(alias) for alias in self.all(cst.ImportAlias)}
        bound |= {dotted(name) for name, value in self.assignments if dotted(value) or _loaded_module(value)}
        found: list[tuple[cst.BaseExpression, str]] = []
        for name in self.all(cst.Name):
            if name.value in bound and self.qualified(name):
                node: cst.BaseExpression = name
                while isinstance(parent := self.parent(node), cst.Attribute):
                    node = parent
                found.append((node, self.qualified(node)))
        return found

    @functools.cached_property
    def _positions(self) -> Mapping[Node, metadata.CodeRange]:
        return self._wrapper.resolve(metadata.PositionProvider)

    @functools.cached_property
    def line_starts(self) -> list[int]:
        return [0, *(end.end() for end in LINE_END.finditer(self.text)), len(self.text)]

    @functools.cached_property
    def comments(self) -> list[tuple[str, int]]:
        """Each comment with its line."""
        places = self._positions.items()
        return [(node.value, place.start.line) for node, place in places if isinstance(node, cst.Comment)]

    def position(self, node: Node) -> metadata.CodeRange:
        return self._positions[node]

    def span(self, node: Node) -> tuple[int, int]:
        """Offsets into the text, without the node's own parentheses."""
        start, end = self.position(node).start, self.position(node).end
        return self.line_starts[start.line - 1] + start.column, self.line_starts[end.line - 1] + end.column

    def code(self, node: Node) -> str:
        start, end = self.span(node)
        return self.text[start:end]

    def line(self, number: int) -> str:
        return self.text[self.line_starts[number - 1] : self.line_starts[number]]


def children(node: Node) -> Iterator[Node]:
    """Unlike `node.children`, this copies nothing and leaves out punctuation, so it is far quicker."""
    for field in _child_fields(type(node)):
        value = getattr(node, field)
        for child in value if isinstance(value, list | tuple) else (value,):
            if hasattr(child, "deep_clone"):
                yield child


def walk(node: Node) -> Iterator[Node]:
    pending = [node]
    while pending:
        yield (node := pending.pop())
        pending.extend(children(node))


@functools.cache
def _child_fields(kind: type[Node]) -> tuple[str, ...]:
    names = (field.name for field in dataclasses.fields(kind))
    return tuple(name for name in names if name not in _PUNCTUATION and "whitespace" not in name)


def dotted(node: Node | None) -> str:
    """`a.b.c` as it is written, or "" for any other kind of expression."""
    if isinstance(node, cst.Attribute):
        return f"{owner}.{node.attr.value}" if (owner := dotted(node.value)) else ""
    return node.value if isinstance(node, cst.Name) else ""


def last_name(node: Node | None) -> str:
    """The `c` of `a.b.c`, `a().c`, `c` or `a["c"]`."""
    if isinstance(node, cst.Attribute):
        return node.attr.value
    if isinstance(node, cst.Subscript) and isinstance(index := node.slice[0].slice, cst.Index):
        return string(index.value) or ""
    return node.value if isinstance(node, cst.Name) else ""


def string(node: Node | None) -> str | None:
    """The text between a plain string's quotes."""
    return node.raw_value if isinstance(node, cst.SimpleString) and "b" not in node.prefix else None


def _loaded_module(node: Node) -> str:
    """The `torch` of `pytest.importorskip("torch")`."""
    if isinstance(node, cst.Call) and last_name(node.func) in ("importorskip", "import_module") and node.args:
        return string(node.args[0].value) or ""
    return ""


def bound_name(alias: cst.ImportAlias) -> str:
    return alias.evaluated_alias or alias.evaluated_name.partition(".")[0]


def argument(call: cst.Call, position: int | None, *keywords: str) -> cst.Arg | None:
    for index, given in enumerate(call.args):
        if given.keyword.value in keywords if given.keyword else (index == position and not given.star):
            return given
    return None


def python_error(text: str) -> SyntaxError | None:
    """What the running Python says against the text."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            parsed = ast.parse(text)
    except SyntaxError as error:
        if "too many" not in error.msg:
            return error
    except (RecursionError, MemoryError):
        pass
    else:
        if not _is_deeper_than(parsed, _MAX_PARSED_DEPTH):
            return None
    raise SourceError(f"it is nested more than {MAX_DEPTH} levels deep")


def _is_deeper_than(root: ast.AST, depth: int) -> bool:
    level = [root]
    for _ in range(depth):
        if not (level := [child for node in level for child in ast.iter_child_nodes(node)]):
            return False
    return True


def _parse(text: str) -> cst.Module:
    # Python's parser goes first: it refuses nesting that would overflow libcst's stack, and places errors
    # better. It does not have the last word, because libcst also reads the syntax of newer Pythons.
    complaint = python_error(text)
    try:
        return cst.parse_module(text)
    except (cst.ParserSyntaxError, cst.CSTValidationError) as error:
        if complaint is None:
            raise SourceError(f"libcst cannot parse it: {str(error).splitlines()[0]}") from error
        raise SourceError(complaint.msg, complaint.lineno or 1, complaint.offset or 1) from error
