"""What the rules are given, and what they hand back."""

import enum
import functools
import re
from dataclasses import dataclass

import libcst as cst

from rankwise.lint import project
from rankwise.lint.editing.fixes import Fix, Vocabulary
from rankwise.lint.guard_names import helper_at
from rankwise.lint.options import Options
from rankwise.lint.syntax.conditions import Conditions
from rankwise.lint.syntax.tree import Node, Tree, last_name
from rankwise.lint.syntax.vendors import CUDA, Vendor
from rankwise.records.finding import Severity

DEVICE = "hard-coded-device"
BACKEND = "hard-coded-backend"
DEPRECATED = "deprecated-api"


class Role(enum.Enum):
    USE = enum.auto()
    """Uses one vendor's device for something that any accelerator can do."""
    GUARD = enum.auto()
    """Asks whether that device is there, or in use."""
    VENDOR_ONLY = enum.auto()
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

    def leave(self, hint: str) -> None:
        """Makes it a warning about code that is meant as it is written."""
        self.fix, self.severity, self.hint = None, "warning", hint


class Context:
    """One file, seen as code for one vendor."""

    def __init__(self, tree: Tree, options: Options, vendor: Vendor = CUDA) -> None:
        self.tree = tree
        self.options = options
        self.vendor = vendor
        self.conditions = Conditions(tree, vendor, lambda node: helper_at(tree, node, vendor) is not None)

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tree, self.options)

    def may_be_mocked(self, function: str) -> bool:
        """Whether a test may replace the vendor's function, which `torch.accelerator` would not notice."""
        return self._patches_vendor or project.is_mocked(f"{self.vendor.module}.{function}", self.options)

    @functools.cached_property
    def _patches_vendor(self) -> bool:
        tree, module = self.tree, self.vendor.module
        for node, name in tree.imported:
            parent = tree.parent(node)
            if name.startswith(f"{module}.") and isinstance(parent, cst.AssignTarget):
                return True
            call = tree.parent(parent)
            is_patch = isinstance(call, cst.Call) and last_name(call.func) in (
                "object",
                "setattr",
                "multiple",
            )
            if name == module and is_patch:
                return True
        texts = (text.raw_value for text in tree.all(cst.SimpleString) if module in text.value)
        return any(re.fullmatch(rf"[\w.]*{module}(\.[a-z_]+)?", text) for text in texts)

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
