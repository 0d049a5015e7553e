"""A fix is a few edits to the text, so every other byte of the file stays as it was."""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

import libcst as cst

from rankwise.lint.options import Options, Release, first_name
from rankwise.lint.syntax.tree import Node, Tree, bound_name, dotted, last_name, walk

DEVICE_TYPE = 'getattr({torch}.accelerator.current_accelerator(), "type", "cuda")'
"""Without an accelerator this is still "cuda", so the code does there exactly what it did. It does not ask
`is_available()`, which would start the driver at import, before CUDA_VISIBLE_DEVICES is set or a fork."""

SHARED_MODULE, SHARED_NAME = "accelerator_type", "DEVICE_TYPE"

_DEVICE_TYPE_SINCE = (2, 7)
_DEVICE_TYPE_CODE = re.compile(r"getattr\(\w+\.accelerator\.current_accelerator\(\),.type.,.cuda.\)")
_CONSTANT_NAMES = ("DEVICE_TYPE", "ACCELERATOR_TYPE", "ACCELERATOR_DEVICE_TYPE")
_SCRIPTERS = (
    "torch.jit.script",
    "torch.jit.script_method",
    "torch.jit.export",
    "torch.jit.script_if_tracing",
)


def device_type_code(torch: str, options: Options) -> str:
    code = DEVICE_TYPE.format(torch=torch)
    if options.min_torch < _DEVICE_TYPE_SINCE:
        return f'{code} if {torch}.__version__ >= "2.7" else "cuda"'
    return code


class Edit(NamedTuple):
    start: int
    end: int
    text: str


class Vocabulary:
    """What a file offers its fixes: its imports of torch, and a name for the device type."""

    def __init__(self, tree: Tree, options: Options) -> None:
        self.tree = tree
        self.options = options
        self.identifiers = {name.value for name in tree.all(cst.Name)}
        self.order: dict[Node, int] = {line: index for index, line in enumerate(tree.module.body)}
        self.import_lines = [line for line in tree.module.body if _is_import_line(line)]
        self.aliases: dict[str, list[cst.ImportAlias]] = {}
        for alias in tree.all(cst.ImportAlias):
            self.aliases.setdefault(self._meaning(alias), []).append(alias)

    def _meaning(self, alias: cst.ImportAlias) -> str:
        statement = self.tree.parent(alias)
        if isinstance(statement, cst.ImportFrom):
            return f"{'.' * len(statement.relative)}{dotted(statement.module)}.{alias.evaluated_name}"
        return alias.evaluated_name if alias.asname else bound_name(alias)

    def place(self, node: Node) -> int:
        """Which of the module's statements holds the node."""
        return next(self.order[each] for each in (node, *self.tree.ancestors(node)) if each in self.order)

    @functools.cached_property
    def torch_place(self) -> int:
        """From which statement on torch is certainly loaded."""
        places = (
            self.place(alias)
            for meaning, aliases in self.aliases.items()
            if meaning.partition(".")[0] == "torch"
            for alias in aliases
            if self.is_top_level(alias)
        )
        return min(places, default=len(self.order))

    def is_top_level(self, alias: cst.ImportAlias) -> bool:
        line = self.tree.parent(self.tree.parent(alias))
        return line in self.order and _is_import_line(line)

    def name_for(self, module: str, at: Node) -> str:
        """The name under which a module is certainly imported at a place, or ""."""
        for alias in self.aliases.get(module, ()):
            name = bound_name(alias)
            imports = [getattr(binding, "node", None) for binding in self.tree.bindings(name, at)]
            is_visible = self.tree.parent(alias) in imports and self.tree.imported_as(name, at) == module
            if is_visible and self._runs_before(alias, at):
                return name
        return ""

    def _runs_before(self, alias: cst.ImportAlias, at: Node) -> bool:
        line = self.tree.parent(self.tree.parent(alias))
        if line in self.order:
            return self.order[line] < self.place(at)
        is_around = self.tree.parent(line) in self.tree.ancestors(at)
        return is_around and self.tree.span(alias) < self.tree.span(at)

    @functools.cached_property
    def constant(self) -> tuple[str, int | None]:
        """The name for the device type, and where it is defined if the file has it already."""
        for target in self.tree.all(cst.AssignTarget):
            line = self.tree.parent(self.tree.parent(target))
            value = self.tree.value(target.target) if line in self.order else None
            value = value.body if isinstance(value, cst.IfExp) else value
            if isinstance(value, cst.Call) and is_device_type(self.tree, value):
                return dotted(target.target), self.order[line]
        shared = self.options.shared_constant
        for meaning, aliases in self.aliases.items():
            is_shared = meaning.endswith(f"{SHARED_MODULE}.{SHARED_NAME}") or (
                shared and meaning == f"{shared.statement.split()[1]}.{shared.name}"
            )
            if is_shared and self.is_top_level(aliases[0]):
                return bound_name(aliases[0]), self.place(aliases[0])
        names = (shared.name, *_CONSTANT_NAMES) if shared else _CONSTANT_NAMES
        return next((name for name in names if name not in self.identifiers), ""), None

    @functools.cached_property
    def device_values(self) -> list[Node]:
        """What this file assigns to the project's own name for the device."""
        return [value for target, value in self.tree.assignments if dotted(target) == self.options.device]

    @functools.cached_property
    def scripted(self) -> set[str]:
        """The functions and classes that are handed to TorchScript, which cannot read a global."""
        names: set[str] = set()
        for node, name in self.tree.imported:
            if name in _SCRIPTERS:
                call, holder = self.tree.call_of(node), self.tree.parent(self.tree.parent(node))
                if call and call.args:
                    names |= self._scripted_names(call.args[0].value)
                else:
                    names.add(last_name(getattr(holder, "name", None)))
        definitions: list[cst.FunctionDef | cst.ClassDef] = [
            *self.tree.all(cst.FunctionDef),
            *self.tree.all(cst.ClassDef),
        ]
        pending = list(names)
        while pending:  # TorchScript also compiles whatever they call.
            name = pending.pop()
            nodes = (node for each in definitions if each.name.value == name for node in walk(each))
            calls = (dotted(node.func) for node in nodes if isinstance(node, cst.Call))
            called = {each.removeprefix("self.") for each in calls} - names
            names |= called
            pending += called
        return names

    def _scripted_names(self, given: Node) -> set[str]:
        """Anything but a plain function may be, or may hold, any module of the file."""
        given = self.tree.value(given) or given
        found = self.tree.definitions(given) if isinstance(given, cst.Name) else []
        is_function = any(isinstance(each, cst.FunctionDef) for each in found)
        return {last_name(given)} if is_function else {last_name(given), "forward"}


class Fix:
    """Gathers edits, what they need at the top of the file, and any reason to hold them back."""

    def __init__(self, vocabulary: Vocabulary, node: Node, own_device: str) -> None:
        self._own_device = own_device
        self._words = vocabulary
        self._tree = vocabulary.tree
        self._node = node
        self.place = vocabulary.place(node)
        self.edits: list[Edit] = []
        self.imports: set[str] = set()
        self.defines_constant = False
        self.doubt = ""
        """Why the fix is unsafe."""
        self.obstacle = ""
        """Why it cannot be made at all."""

    def unsafe(self, doubt: str) -> "Fix":
        self.doubt = self.doubt or doubt
        return self

    def supports(self, release: Release) -> bool:
        return self._words.options.min_torch >= release

    def needs(self, release: Release) -> None:
        if not self.supports(release):
            self.obstacle = f"the fix needs torch {release[0]}.{release[1]}, and the project allows older"

    def torch(self, path: str, since: Release = (1, 0)) -> str:
        """How to write `torch.<path>` here."""
        self.needs(since)
        module, _, name = f"torch.{path}".rpartition(".")
        if short := self._words.name_for(module, self._node):
            return f"{short}.{name}"
        return f"{self._torch_name()}.{path}"

    def _loaded_torch(self) -> str:
        """Even an optional import has succeeded if the code that is being replaced uses it."""
        root = self._node
        while isinstance(root, cst.Attribute):
            root = root.value
        return dotted(root) if self._tree.qualified(root) == "torch" else self._words.name_for("torch", root)

    def _torch_name(self) -> str:
        if name := self._loaded_torch():
            return name
        bindings = self._tree.bindings("torch", self._node)
        is_local = any(binding.scope is not binding.scope.globals for binding in bindings)
        if is_local or (bindings and not self._tree.imported_as("torch", self._node)):
            self.obstacle = "the name `torch` means something else here"
        elif self.place <= self._words.torch_place:
            self.unsafe("the fix would import torch, which the file does not do above this line")
        self.imports.add("import torch")
        return "torch"

    def device_type(self) -> str:
        """An expression that is "cuda" on CUDA and on a machine with no accelerator."""
        options = self._words.options
        if not options.may_fall_back:
            self.needs(_DEVICE_TYPE_SINCE)
        name, defined = self._words.constant
        if defined is not None and defined < self.place and len(self._tree.bindings(name, self._node)) == 1:
            found = next(iter(self._tree.bindings(name, self._node)))
            if found.scope is found.scope.globals:
                return name
        is_lazy = self.place <= self._words.torch_place and self._loaded_torch()
        if defined is not None or not name or is_lazy:
            code = device_type_code(self._torch_name(), options)
            return code if self.supports(_DEVICE_TYPE_SINCE) else f"({code})"
        if self.place <= self._words.torch_place:
            self._torch_name()
        if options.shared_constant and options.shared_constant.name == name:
            self.imports.add(options.shared_constant.statement)
        else:
            self.defines_constant = True
        return name

    def device(self) -> str:
        """Where to put a tensor: the project's own name for it, if it has one that can be used here."""
        device, statement = self._own_device, self._words.options.device_import
        if not device or self._defines(device.removesuffix("()")):
            return self.device_type()
        bindings = self._tree.bindings(first_name(device), self._node)
        if not bindings and statement:
            self.imports.add(statement)
            return device
        nodes = [getattr(binding, "node", None) for binding in bindings]
        is_ready = len(nodes) == 1 and nodes[0] and self._is_bound_before(nodes[0])
        return device if is_ready else self.device_type()

    def _defines(self, device: str) -> bool:
        """Whether the node is in the code that gives the device its value, or runs before that."""
        function = self._tree.enclosing(self._node, cst.FunctionDef)
        if function and function.name.value == device.rpartition(".")[2]:
            return True
        return any(
            self._tree.span(value)[1] > self._tree.span(self._node)[0]
            for value in self._words.device_values
            if self._tree.enclosing(value, cst.FunctionDef) is function
        )

    def _is_bound_before(self, binding: Node) -> bool:
        if isinstance(binding, cst.Param):
            return binding.default is None  # A fixture or `self`, and not an option of the same name.
        line = self._tree.statement(binding)
        is_global = self._tree.parent(line) in self._words.order or line in self._words.order
        return is_global and self._words.place(binding) < self.place

    def device_module(self) -> str:
        if not self.supports((2, 4)):
            return f"getattr({self._torch_name()}, {self.device_type()})"
        return f"{self.torch('get_device_module', (2, 4))}({self.device_type()})"

    def replace(self, node: Node, text: str) -> "Fix":
        start, end = self._tree.span(node)
        whole = self._tree.text
        # `else"cuda"if` is valid, and a name in the string's place needs spaces.
        before = " " if whole[start - 1 : start].isalnum() else ""
        after = " " if whole[end : end + 1].isalnum() else ""
        return self.edit(start, end, f"{before}{text}{after}")

    def use_sibling(self, sibling: str) -> "Fix":
        """Writes another name of the same module in the node's place, and imports it as the node was."""
        node, tree = self._node, self._tree
        if isinstance(node, cst.Attribute):
            return self.replace(node.attr, sibling)
        qualified = tree.qualified(node)
        if tree.imported_as(sibling, node).endswith(f".{sibling}"):
            return self.replace(node, sibling)
        imports = tree.definitions(node) if isinstance(node, cst.Name) else []
        aliases = [alias for alias in self._words.aliases.get(qualified, []) if tree.parent(alias) in imports]
        if len(aliases) != 1 or sibling in self._words.identifiers:
            self.obstacle = f"`{sibling}` cannot be imported here"
            return self
        start = tree.span(aliases[0])[0]
        return self.insert(start, f"{sibling},{self.separator(start)}").replace(node, sibling)

    def reword(self, start: int, end: int, words: str) -> None:
        """Changes words inside a string, which nothing can stand in the way of."""
        self.edits.append(Edit(start, end, words))

    def insert(self, offset: int, text: str) -> "Fix":
        return self.edit(offset, offset, text)

    def edit(self, start: int, end: int, text: str) -> "Fix":
        if "#" in self._tree.text[start:end]:
            self.obstacle = "the fix would remove a comment"
        for above in self._tree.ancestors(self._node):
            if isinstance(above, cst.FormattedStringExpression) and (above.equal or re.search("[\"']", text)):
                self.obstacle = "the fix cannot be written inside this f-string"
            elif (
                isinstance(above, cst.FunctionDef | cst.ClassDef) and above.name.value in self._words.scripted
            ):
                self.obstacle = "TorchScript could not compile the fix"
            elif isinstance(above, cst.MatchPattern):
                self.obstacle = "a pattern cannot hold the fix"
        self.edits.append(Edit(start, end, text))
        return self

    def prepend_argument(self, call: cst.Call, text: str) -> "Fix":
        if not call.args:
            return self.insert(self._tree.span(call)[1] - 1, text)
        if isinstance(call.args[0].value, cst.GeneratorExp) and not call.args[0].value.lpar:
            self.obstacle = "the call's argument is a bare generator"
        start = self._tree.span(call.args[0])[0]
        return self.insert(start, f"{text},{self.separator(start)}")

    def append_argument(self, call: cst.Call, text: str) -> "Fix":
        if not call.args:
            return self.prepend_argument(call, text)
        start, end = self._tree.span(call.args[-1])
        if call.args[-1].keyword and self.separator(start) != " ":  # A comment stays with its own argument.
            return self.insert(start, f"{text},{self.separator(start)}")
        return self.insert(end, f", {text}")

    def separator(self, offset: int) -> str:
        """What goes between two items of a list, to match the item that starts at the offset."""
        before = self._tree.text[max(0, offset - 200) : offset]
        match = re.search(r"(?<![\\\r])(\r\n?|\n)[ \t]*\Z", before)
        return match.group() if match else " "


def is_device_type(tree: Tree, call: cst.Call) -> bool:
    """Whether this is the expression that fixes write."""
    if dotted(call.func) != "getattr":
        return False
    code = "".join(tree.module.code_for_node(call).split())
    return bool(_DEVICE_TYPE_CODE.fullmatch(code))


def apply_edits(text: str, edits: Iterable[Edit]) -> str:
    """Edits at one offset are made in the order given, and equal edits are made once."""
    pieces, done = [], 0
    for edit in sorted(dict.fromkeys(edits), key=lambda edit: (edit.start, edit.end)):
        if edit.start < done:
            raise ValueError("two fixes overlap")
        pieces += [text[done : edit.start], edit.text]
        done = edit.end
    return "".join([*pieces, text[done:]])


def _is_import_line(line: Node) -> bool:
    return isinstance(line, cst.SimpleStatementLine) and all(
        isinstance(each, cst.Import | cst.ImportFrom) for each in line.body
    )
