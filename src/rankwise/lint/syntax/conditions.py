"""What is known to be true where a piece of code runs."""

import enum
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import libcst as cst

from rankwise.lint.syntax.tree import MAX_HOPS, Node, Tree, argument, dotted, last_name, string, walk
from rankwise.lint.syntax.vendors import Vendor

_SKIPS_IF = re.compile(r"skip_?if|skip_but_pass_in_sandcastle_if", re.IGNORECASE)
_SKIPS = frozenset({"skip", "skipTest", "SkipTest", "Skipped"})
_EXITS = frozenset({"exit", "_exit", "quit"})
_FLIPPED: dict[type[Node], type[Node]] = {
    cst.LessThan: cst.GreaterThan,
    cst.LessThanEqual: cst.GreaterThanEqual,
    cst.GreaterThan: cst.LessThan,
    cst.GreaterThanEqual: cst.LessThanEqual,
}


class Basis(enum.Enum):
    BRANCH = enum.auto()
    """The code is in a branch, or follows an early `return`."""
    SKIP = enum.auto()
    DEMAND = enum.auto()
    """An `assert` or a `raise`: it protects the code below, but not the caller."""


class Condition(NamedTuple):
    test: cst.BaseExpression
    holds: bool
    origin: Basis


class Fact(NamedTuple):
    """A part of a condition that has no `and`, `or` or `not`."""

    test: cst.BaseExpression
    holds: bool


class Skip(NamedTuple):
    condition: Condition
    """What is true where the test is not skipped."""
    reason: Node | None


class Conditions:
    def __init__(self, tree: Tree, vendor: Vendor, is_helper: Callable[[Node], bool]) -> None:
        """`is_helper` tells whether a name stands for a question about the vendor, as `TEST_CUDA` does."""
        self._tree = tree
        self._vendor = vendor
        self._is_helper = is_helper
        self._exits: dict[Node, tuple[list[Condition], dict[Node, int]]] = {}
        self._facts: dict[Condition, list[Fact]] = {}

    def at(self, node: Node) -> Iterator[Condition]:
        """Innermost first."""
        for parent in self._tree.ancestors(node):
            if isinstance(parent, cst.If | cst.IfExp) and node is not parent.test:
                if node is parent.body or node is parent.orelse:
                    yield Condition(parent.test, node is parent.body, Basis.BRANCH)
            elif isinstance(parent, cst.BooleanOperation) and node is parent.right:
                yield Condition(parent.left, isinstance(parent.operator, cst.And), Basis.BRANCH)
            elif isinstance(parent, cst.IndentedBlock | cst.Module):
                yield from self._before(node, parent)
            elif isinstance(parent, cst.FunctionDef | cst.ClassDef) and node is parent.body:
                yield from self.skips(parent)
            node = parent

    def skips(self, test: cst.FunctionDef | cst.ClassDef) -> Iterator[Condition]:
        for decorator in test.decorators:
            yield from self._skip_mark(decorator.decorator)
        if isinstance(test, cst.FunctionDef) and test.name.value.startswith("test"):
            yield from self._module_marks

    @functools.cached_property
    def _module_marks(self) -> list[Condition]:
        marks = [
            statement.value
            for statement in small_statements(self._tree.module)
            if isinstance(statement, cst.Assign) and dotted(statement.targets[0].target) == "pytestmark"
        ]
        return [condition for mark in marks for condition in self._skip_mark(mark)]

    @functools.cached_property
    def skips_in_file(self) -> list[Skip]:
        """Every skip mark, and every `if` that ends in a skip."""
        found = []
        for call in self._tree.all(cst.Call):
            for condition in self._skip_call(call):
                found.append(Skip(condition, argument(call, 1, "reason", "msg")))
        for branch in self._tree.all(cst.If):
            if way_out(branch.body) is Basis.SKIP:
                found.append(
                    Skip(Condition(branch.test, False, Basis.SKIP), small_statements(branch.body)[-1])
                )
        return found

    @functools.cached_property
    def skip_guards(self) -> set[Node]:
        """The questions about the vendor that skip a test unless the answer is yes."""
        return {guard for skip in self.skips_in_file for guard in self.vendor_guards(skip.condition)}

    def facts(self, condition: Condition) -> list[Fact]:
        if condition not in self._facts:
            self._facts[condition] = list(self._split(condition.test, condition.holds, MAX_HOPS))
        return self._facts[condition]

    def has_device(self, node: Node) -> bool:
        """Whether the node can run only where there is an accelerator."""
        steps = itertools.pairwise((node, *self._tree.ancestors(node)))
        is_called = any(isinstance(above, cst.FunctionDef) and below is above.body for below, above in steps)
        # The body of a skipped class, and the decorators in it, still run at import.
        conditions = (each for each in self.at(node) if is_called or each.origin is not Basis.SKIP)
        facts = (fact for each in conditions if not self._reads_attribute(each) for fact in self.facts(each))
        return any(self._device_query(fact, (self._vendor.module, "torch.accelerator")) for fact in facts)

    def _reads_attribute(self, condition: Condition) -> bool:
        """What this file assigns to `self.on` proves nothing, since any other code may set it too."""
        nodes = (node for fact in self.facts(condition) for node in walk(fact.test))
        return any(isinstance(node, cst.Attribute) and self._tree.values(node) for node in nodes)

    def vendor_guards(self, condition: Condition) -> list[Node]:
        """The questions about the vendor to which the condition says yes."""
        return [guard for fact in self.facts(condition) if (guard := self._vendor_guard(fact))]

    def _vendor_guard(self, fact: Fact) -> Node | None:
        test = fact.test
        if query := self._device_query(fact, (self._vendor.module,)):
            return query
        if isinstance(test, cst.Comparison) and len(test.comparisons) == 1:
            is_negated = isinstance(test.comparisons[0].operator, cst.NotEqual | cst.NotIn | cst.IsNot)
            right = test.comparisons[0].comparator
            listed = [each.value for each in getattr(right, "elements", ())]
            sides = [test.left, right] + ([] if {"cpu", "gloo"} & set(map(string, listed)) else listed)
            return next(filter(self._names_vendor, sides), None) if fact.holds != is_negated else None
        if not fact.holds:
            return None
        if isinstance(test, cst.Call):
            if last_name(test.func) == "startswith" and test.args and self._names_vendor(test.args[0].value):
                return test.args[0].value
            asks_backend = last_name(test.func) == f"is_{self._vendor.backend}_available"
            return test.func if asks_backend or self._is_helper(test.func) else None
        is_tensor_flag = isinstance(test, cst.Attribute) and test.attr.value == f"is_{self._vendor.device}"
        return test if is_tensor_flag or self._is_helper(test) else None

    def _names_vendor(self, node: Node) -> bool:
        return string(node) in self._vendor or self._tree.qualified(node).endswith(
            self._vendor.backend_constant
        )

    def _device_query(self, fact: Fact, modules: Sequence[str]) -> Node | None:
        """The function, if the fact says that one of the modules has a device."""
        test, queries = fact.test, ["device_count"]
        if isinstance(test, cst.Comparison):
            counted = self._counted(test, fact.holds)
            test = (counted and self._tree.value(counted)) or counted or test
        elif fact.holds:
            queries.append("is_available")
        else:
            return None
        names = [f"{module}.{query}" for module in modules for query in queries]
        return test.func if isinstance(test, cst.Call) and self._tree.qualified(test.func) in names else None

    def _counted(self, test: cst.Comparison, holds: bool) -> cst.BaseExpression | None:
        """The side that the comparison shows to be above zero."""
        if len(test.comparisons) != 1:
            return None
        count, bound = test.left, test.comparisons[0].comparator
        operator: type[Node] = type(test.comparisons[0].operator)
        if isinstance(count, cst.Integer):
            count, bound, operator = bound, count, _FLIPPED.get(operator, operator)
        if not isinstance(bound, cst.Integer):
            return None
        limit = bound.evaluated_value
        with_none: dict[type[Node], bool] = {
            cst.LessThan: limit > 0,
            cst.LessThanEqual: True,
            cst.GreaterThan: False,
            cst.GreaterThanEqual: limit == 0,
            cst.Equal: limit == 0,
            cst.NotEqual: limit != 0,
        }
        return count if with_none.get(operator, holds) != holds else None

    def _split(self, test: cst.BaseExpression, holds: bool, hops: int) -> Iterator[Fact]:
        if isinstance(test, cst.UnaryOperation) and isinstance(test.operator, cst.Not):
            yield from self._split(test.expression, not holds, hops)
        elif isinstance(test, cst.BooleanOperation) and isinstance(test.operator, cst.And) == holds:
            yield from self._split(test.left, holds, hops)
            yield from self._split(test.right, holds, hops)
        else:
            yield Fact(test, holds)
            if hops and (meaning := self._meaning(test)):
                yield from self._split(meaning, holds, hops - 1)

    def _meaning(self, test: cst.BaseExpression) -> cst.BaseExpression | None:
        """What a variable, or a function of one line, stands for."""
        if isinstance(test, cst.NamedExpr):
            return test.value
        if isinstance(test, cst.IfExp) and (dotted(test.body), dotted(test.orelse)) == ("True", "False"):
            return test.test
        if not isinstance(test, cst.Call):
            return self._tree.value(test)
        if dotted(test.func) == "bool" and test.args:
            return test.args[0].value
        found = self._tree.definitions(test.func) if isinstance(test.func, cst.Name) else []
        if len(found) == 1 and isinstance(found[0], cst.FunctionDef):
            body = [each for each in small_statements(found[0].body) if not isinstance(each, cst.Expr)]
            return body[0].value if len(body) == 1 and isinstance(body[0], cst.Return) else None
        return None

    def _skip_mark(self, mark: cst.BaseExpression) -> Iterator[Condition]:
        mark = self._tree.value(mark) or mark
        if isinstance(mark, cst.List | cst.Tuple):
            for element in mark.elements:
                yield from self._skip_call(self._tree.value(element.value) or element.value)
        else:
            yield from self._skip_call(mark)
            if self._is_helper(mark.func if isinstance(mark, cst.Call) else mark):
                yield Condition(mark, True, Basis.SKIP)

    def _skip_call(self, mark: cst.BaseExpression) -> Iterator[Condition]:
        if isinstance(mark, cst.Call) and (test := argument(mark, 0, "condition")):
            name = last_name(mark.func)
            if name == "skipUnless" or _SKIPS_IF.fullmatch(name):
                yield Condition(test.value, name == "skipUnless", Basis.SKIP)

    def _before(self, statement: Node, block: cst.IndentedBlock | cst.Module) -> Iterator[Condition]:
        if block not in self._exits:
            found: list[Condition] = []
            counts: dict[Node, int] = {}
            for each in block.body:
                counts[each] = len(found)
                found.extend(filter(self._is_about_devices, _left_true_by(each)))
            self._exits[block] = found, counts
        found, counts = self._exits[block]
        yield from reversed(found[: counts.get(statement, 0)])

    def _is_about_devices(self, condition: Condition) -> bool:
        """Drops the hundreds of assertions that a test can have, each of which every later line would ask."""
        return condition.origin is not Basis.DEMAND or bool(
            re.search(
                r"cuda|nccl|xpu|xccl|acc|gpu|dev|None", self._tree.module.code_for_node(condition.test), re.I
            )
        )


def small_statements(block: Node) -> list[Node]:
    """A block's statements, with those that share a line taken apart."""
    if isinstance(block, cst.SimpleStatementSuite | cst.SimpleStatementLine):
        return list(block.body)
    if isinstance(block, cst.IndentedBlock | cst.Module):
        return [each for statement in block.body for each in small_statements(statement)]
    return [block]


def _left_true_by(statement: Node) -> Iterator[Condition]:
    if isinstance(statement, cst.If):
        if origin := way_out(statement.body):
            yield Condition(statement.test, False, origin)
        elif isinstance(statement.orelse, cst.Else) and (origin := way_out(statement.orelse.body)):
            yield Condition(statement.test, True, origin)
    elif isinstance(statement, cst.SimpleStatementLine):
        for each in statement.body:
            if isinstance(each, cst.Assert):
                yield Condition(each.test, True, Basis.DEMAND)


def way_out(block: cst.BaseSuite) -> Basis | None:
    """How the block leaves the code that follows it, if it does."""
    last = small_statements(block)[-1]
    if isinstance(last, cst.Return | cst.Continue | cst.Break):
        return Basis.BRANCH
    called = last.exc if isinstance(last, cst.Raise) else getattr(last, "value", None)
    name = last_name(called.func) if isinstance(called, cst.Call) else ""
    if isinstance(last, cst.Raise | cst.Expr) and name in _SKIPS:
        return Basis.SKIP
    is_exit = isinstance(last, cst.Expr) and name in _EXITS
    return Basis.DEMAND if is_exit or isinstance(last, cst.Raise) else None
