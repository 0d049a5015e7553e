"""What the rules are given, and what they hand back."""

import enum
import functools
import re
from dataclasses import dataclass

import libcst as cst

from rankwise.lint.editing.fixes import Fix, Vocabulary
from rankwise.lint.options import Options
from rankwise.lint.syntax.conditions import Conditions
from rankwise.lint.syntax.tree import Node, Tree, last_name
from rankwise.records.finding import Severity

DEVICE = "hard-coded-device"
BACKEND = "hard-coded-backend"
DEPRECATED = "deprecated-api"


class Role(enum.Enum):
    USE = enum.auto()
    """Uses CUDA for something that any accelerator can do."""
    GUARD = enum.auto()
    """Asks whether CUDA is there, or in use."""
    CUDA_ONLY = enum.auto()
    OTHER = enum.auto()


@dataclass
class Flag:
    code: str
    node: Node
    message: str
    hint: str
    fix: Fix | None = None
    role: Role = Role.OTHER
    severity: Severity = "error"
    related: Node | None = None
    anchor: Node | None = None
    """Where the finding points, if not at the start of the node."""


class Context:
    def __init__(self, tree: Tree, options: Options) -> None:
        self.tree = tree
        self.options = options
        self.conditions = Conditions(tree)

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tree, self.options)

    @functools.cached_property
    def patches_cuda(self) -> bool:
        """Whether the file replaces parts of `torch.cuda`, which `torch.accelerator` might not notice."""
        tree = self.tree
        for node, name in tree.imported:
            parent = tree.parent(node)
            if name.startswith("torch.cuda.") and isinstance(parent, cst.AssignTarget):
                return True
            call = tree.parent(parent)
            is_patch = isinstance(call, cst.Call) and last_name(call.func) in (
                "object",
                "setattr",
                "multiple",
            )
            if name == "torch.cuda" and is_patch:
                return True
        texts = (text.raw_value for text in tree.all(cst.SimpleString) if "torch.cuda" in text.value)
        return any(re.fullmatch(r"[\w.]*torch\.cuda(\.[a-z_]+)?", text) for text in texts)

    def fix(self, node: Node) -> Fix:
        # The project's own device may be the CPU, on which the error that is being waited for never comes.
        own_device = self.options.device and ("" if self.catches_errors(node) else self.options.device)
        return Fix(self.vocabulary, node, own_device)

    def is_test_assertion(self, node: Node) -> bool:
        function = self.tree.enclosing(node, cst.FunctionDef)
        statement = self.tree.statement(node)
        called = getattr(getattr(statement, "value", None), "func", None)
        is_assertion = isinstance(statement, cst.Assert) or last_name(called).startswith("assert")
        return is_assertion and function is not None and function.name.value.lstrip("_").startswith("test")

    def catches_errors(self, node: Node) -> bool:
        """Whether code around the node handles what it raises."""
        for above in self.tree.ancestors(node):
            if isinstance(above, cst.Try | cst.TryStar) and above.handlers and node is above.body:
                return True
            for item in above.items if isinstance(above, cst.With) else ():
                name = last_name(item.item.func) if isinstance(item.item, cst.Call) else ""
                if name == "suppress" or "raises" in name.lower():
                    return True
            node = above
        return False
