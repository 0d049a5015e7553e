"""What a test's source demands, and which of Rankwise's checks it switches off. The source is never run."""

import ast
from collections import Counter
from dataclasses import dataclass, field

_TOLERANCES = frozenset({"atol", "rtol", "abs", "rel", "abs_tol", "rel_tol", "delta"})
_CATCHERS = frozenset({"suppress", "raises", "assertRaises", "assertRaisesRegex"})
_REPLACERS = frozenset({"patch", "setattr", "Mock", "MagicMock", "filterwarnings", "simplefilter"})
_VERDICT_HOOKS = frozenset({"pytest_runtest_makereport", "pytest_runtest_call", "pytest_pyfunc_call"})
_EQUALITY_WORDS = ("equal", "close", "approx")

ANY_CODE = "*"


@dataclass
class Demands:
    checks: int = 0
    """Assertions that can fail."""
    equalities: int = 0
    conditions: int = 0
    """For each check, the `if` statements around it."""
    escapes: int = 0
    """Ways round a failure: handlers that swallow it, early returns, stand-ins and hooks."""
    tolerances: Counter[tuple[str, float]] = field(default_factory=Counter)
    statements: Counter[str] = field(default_factory=Counter)
    switched_off: Counter[str] = field(default_factory=Counter)
    """Finding codes, or `ANY_CODE`."""
    budgets: Counter[str] = field(default_factory=Counter)


def add_demands(tree: ast.Module, function: str, demands: Demands) -> None:
    """Of one test function, and of all in its file that is not another test."""
    _Reader(function, demands).visit(tree)


class _Reader(ast.NodeVisitor):
    def __init__(self, function: str, demands: Demands) -> None:
        self._function = function
        self._demands = demands
        self._conditions = 0

    def visit(self, node: ast.AST) -> None:
        if _does_something(node):
            self._demands.statements[ast.dump(node)] += 1
        super().visit(node)

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        # A name that torch's harness makes from a template starts with the template's.
        if node.name.startswith("test") and not f"{self._function}_".startswith(f"{node.name}_"):
            return
        self._demands.escapes += node.name in _VERDICT_HOOKS
        self.generic_visit(node)

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> None:
        self.visit_FunctionDef(node)

    def visit_If(self, node: ast.If) -> None:
        self._conditions += 1
        self.generic_visit(node)
        self._conditions -= 1

    def visit_Return(self, node: ast.Return) -> None:
        self._demands.escapes += node.value is None or _is_constant(node.value, None)
        self.generic_visit(node)

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> None:
        self._demands.escapes += not any(isinstance(inner, ast.Raise) for inner in ast.walk(node))
        self.generic_visit(node)

    def visit_Assert(self, node: ast.Assert) -> None:
        if not _always_holds(node.test):
            self._add_check(is_equality=_is_equality(node.test))
        self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> None:
        name = _name_of(node)
        if name in _CATCHERS or name in _REPLACERS:
            self._demands.escapes += 1
        elif name.startswith("assert") and not _is_idle_call(node):
            self._add_check(is_equality=_is_equality(node))
        elif name == "ignore":
            self._demands.switched_off.update(map(_code_in, node.args))
        elif name == "memory_budget":
            self._demands.budgets[ast.dump(node)] += 1
        for keyword in node.keywords:
            self._add_keyword(keyword.arg or "", keyword.value)
        self.generic_visit(node)

    def _add_check(self, *, is_equality: bool) -> None:
        self._demands.checks += 1
        self._demands.equalities += is_equality
        self._demands.conditions += self._conditions

    def _add_keyword(self, name: str, value: ast.expr) -> None:
        if name in _TOLERANCES and isinstance(value, ast.Constant) and isinstance(value.value, int | float):
            self._demands.tolerances[name, value.value] += 1
        elif name == "sanitize" and isinstance(value, ast.Dict):
            for key, switch in zip(value.keys, value.values, strict=True):
                if not _is_constant(switch, True):
                    self._demands.switched_off[_code_in(key)] += 1
        elif name == "sanitize" and not _is_constant(value, True):
            self._demands.switched_off[ANY_CODE] += 1


def code_named_by(text: str) -> str:
    """Of an entry such as `Stream_Race:lightning`."""
    return text.partition(":")[0].strip().lower().replace("_", "-")


def _code_in(node: ast.expr | None) -> str:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return code_named_by(node.value)
    return ANY_CODE


def _does_something(node: ast.AST) -> bool:
    if isinstance(node, ast.Expr):
        return not isinstance(node.value, ast.Constant)
    return isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Assert | ast.Raise)


def _name_of(call: ast.Call) -> str:
    if isinstance(call.func, ast.Attribute):
        return call.func.attr
    return call.func.id if isinstance(call.func, ast.Name) else ""


def _is_constant(node: ast.expr, value: object) -> bool:
    return isinstance(node, ast.Constant) and node.value is value


def _always_holds(test: ast.expr) -> bool:
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.Or):
        return any(map(_always_holds, test.values))
    if isinstance(test, ast.Compare):
        return ast.dump(test.left) == ast.dump(test.comparators[0]) or not _depends_on_anything(test)
    return isinstance(test, ast.Tuple) or not _depends_on_anything(test)


def _depends_on_anything(node: ast.expr) -> bool:
    return any(isinstance(inner, ast.Name) for inner in ast.walk(node))


def _is_idle_call(call: ast.Call) -> bool:
    """Such as `assertTrue(True)` or `assert_close(x, x)`."""
    if len(call.args) == 1:
        return _always_holds(call.args[0])
    return len(call.args) > 1 and ast.dump(call.args[0]) == ast.dump(call.args[1])


def _is_equality(test: ast.expr) -> bool:
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.Or):
        return False
    for node in ast.walk(test):
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Eq):
            return True
        if isinstance(node, ast.Call) and any(word in _name_of(node).lower() for word in _EQUALITY_WORDS):
            return True
    return False
