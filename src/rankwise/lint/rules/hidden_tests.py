"""A decorator that turns a test class into a function, so that no runner finds its tests."""

from collections.abc import Iterator

import libcst as cst

from rankwise.lint import project
from rankwise.lint.flags import Context, Flag
from rankwise.lint.syntax.conditions import small_statements
from rankwise.lint.syntax.tree import MAX_HOPS, Node, Tree, children, dotted, last_name, walk

_DISTRIBUTED = "torch.testing._internal.common_distributed"
_COMMON = "torch.testing._internal.common_utils"
TORCH_WRAPPERS = {
    f"{_DISTRIBUTED}.skip_if_lt_x_gpu": 1,
    f"{_DISTRIBUTED}.nccl_skip_if_lt_x_gpu": 1,
    f"{_DISTRIBUTED}.require_n_gpus_for_nccl_backend": 1,
    f"{_DISTRIBUTED}.skip_if_no_gpu": 0,
    f"{_DISTRIBUTED}.skip_if_small_worldsize": 0,
    f"{_DISTRIBUTED}.skip_if_odd_worldsize": 0,
    f"{_DISTRIBUTED}.with_nccl_blocking_wait": 0,
    f"{_DISTRIBUTED}.with_dist_debug_levels": 1,
    f"{_COMMON}.skipIfHpu_BUGGY": 0,
    f"{_COMMON}.skipIfRocm_BUGGY": 0,
    f"{_COMMON}.skipIfXpu_BUGGY": 0,
    f"{_COMMON}.slowTest": 0,
    f"{_COMMON}.slowTestIf": 1,
    "torch.testing._internal.distributed._tensor.common_dtensor.with_comms": 0,
    "torch.no_grad": 1,
    "torch.enable_grad": 1,
    "torch.inference_mode": 1,
}
"""Decorators that wrap, and how many calls make each into a decorator: 1 for `@name(...)`."""

_KINDS = frozenset({"type", "FunctionType"})
_HINT = "Decorate each test method, or use unittest.skipIf or a pytest mark, which keep the class."


def check(context: Context) -> Iterator[Flag]:
    tree = context.tree
    for test_class in tree.all(cst.ClassDef):
        for decorator in test_class.decorators if _is_test_class(test_class) else ():
            expression = decorator.decorator
            if _wraps(tree, expression, 0, MAX_HOPS * 2):
                name = last_name(expression.func if isinstance(expression, cst.Call) else expression)
                message = f"`{name}` turns `{test_class.name.value}` into a function, so its tests never run"
                yield Flag("hidden-tests", decorator, message, _HINT, related=test_class.name)


def _is_test_class(node: cst.ClassDef) -> bool:
    methods = [each.name.value for each in small_statements(node.body) if isinstance(each, cst.FunctionDef)]
    is_derived = any("Test" in last_name(base.value) for base in node.bases)
    is_named = node.name.value.startswith("Test")
    has_tests = any(name.startswith("test") for name in methods)
    return is_derived or (has_tests and (is_named or bool(node.bases)))


def _wraps(tree: Tree, node: Node, calls: int, hops: int) -> bool:
    """Whether the value, after it is called `calls` times, is a decorator that returns a function."""
    if not hops:
        return False
    if isinstance(node, cst.Call):
        if tree.qualified(node.func) == "functools.partial" and node.args:
            return _wraps(tree, node.args[0].value, calls, hops - 1)
        return _wraps(tree, node.func, calls + 1, hops - 1)
    if isinstance(node, cst.IfExp):
        return any(_wraps(tree, branch, calls, hops - 1) for branch in (node.body, node.orelse))
    if isinstance(node, cst.FunctionDef | cst.Lambda):
        return _function_wraps(tree, node, calls, hops - 1)
    if isinstance(node, cst.ClassDef):
        methods = [each for each in small_statements(node.body) if isinstance(each, cst.FunctionDef)]
        found = [each for each in methods if each.name.value == "__call__"] if calls == 1 else []
        return any(_function_wraps(tree, method, 0, hops - 1) for method in found)
    if name := tree.qualified(node):
        return _import_wraps(tree, name, calls, hops - 1)
    return isinstance(node, cst.Name) and _name_wraps(tree, node.value, node, calls, hops - 1)


def _name_wraps(tree: Tree, name: str, at: Node, calls: int, hops: int) -> bool:
    if imported := tree.imported_as(name, at):
        return _import_wraps(tree, imported, calls, hops)
    bindings = tree.bindings(name, at)
    for binding in bindings:
        node = getattr(binding, "node", None)
        meanings = tree.values(node) if isinstance(node, cst.Name) else [node]
        if any(_wraps(tree, meaning, calls, hops) for meaning in meanings if meaning):
            return True
    return not bindings and any(_import_wraps(tree, each, calls, hops) for each in _starred(tree, name))


def _starred(tree: Tree, name: str) -> Iterator[str]:
    """What the name is if it comes from one of the file's `import *`."""
    for statement in tree.all(cst.ImportFrom):
        if isinstance(statement.names, cst.ImportStar):
            yield "." * len(statement.relative) + ".".join(filter(None, [dotted(statement.module), name]))


def _import_wraps(tree: Tree, qualified: str, calls: int, hops: int) -> bool:
    if qualified in TORCH_WRAPPERS:
        return TORCH_WRAPPERS[qualified] == calls
    found = project.find_module(qualified, tree.path) if hops else None
    source = project.tree_of(found[0]) if found and found[1].isidentifier() else None
    if not (found and source and source.module.body):
        return False
    return _name_wraps(source, found[1], source.module.body[-1], calls, hops - 1)


def _function_wraps(tree: Tree, function: cst.FunctionDef | cst.Lambda, calls: int, hops: int) -> bool:
    results = [function.body] if isinstance(function, cst.Lambda) else list(_results(function.body))
    decorators = [tree.qualified(each.decorator) for each in getattr(function, "decorators", ())]
    if "contextlib.contextmanager" in decorators:
        return calls == 1
    if calls:
        return any(_wraps(tree, result, calls - 1, hops) for result in results)
    names = [each.name.value for each in (*function.params.posonly_params, *function.params.params)]
    decorated = next((name for name in names if name != "self"), "")
    if not decorated or _looks_for_classes(function, decorated):
        return False
    return any(_is_wrapper(tree, result, decorated, hops) for result in results)


def _results(node: Node) -> Iterator[Node]:
    for child in children(node):
        if isinstance(child, cst.Return) and child.value:
            yield child.value
        elif not isinstance(child, cst.FunctionDef | cst.ClassDef | cst.BaseExpression):
            yield from _results(child)


def _looks_for_classes(function: Node, decorated: str) -> bool:
    for call in walk(function):
        if isinstance(call, cst.Call) and call.args and dotted(call.args[0].value) == decorated:
            kinds = {last_name(each) for given in call.args[1:] for each in walk(given)}
            name = last_name(call.func)
            if name in ("isclass", "issubclass", "isfunction") or (name == "isinstance" and kinds & _KINDS):
                return True
    return False


def _is_wrapper(tree: Tree, result: Node, decorated: str, hops: int) -> bool:
    if not hops:
        return False
    if isinstance(result, cst.IfExp):
        return any(_is_wrapper(tree, branch, decorated, hops - 1) for branch in (result.body, result.orelse))
    if isinstance(result, cst.Call) and result.args:
        given = result.args[0].value
        if dotted(given) == decorated:
            return _wraps(tree, result.func, 0, hops - 1)
        return _is_wrapper(tree, given, decorated, hops - 1)  # Such as `wraps(function)(wrapper)`.
    functions = tree.definitions(result) if isinstance(result, cst.Name) else [result]
    return any(_closes_over(function, decorated) for function in functions)


def _closes_over(function: Node, decorated: str) -> bool:
    """A function that takes the decorated object as its own parameter is a decorator, not a wrapper."""
    if not isinstance(function, cst.FunctionDef | cst.Lambda):
        return False
    is_shadowed = any(each.name.value == decorated for each in function.params.params)
    return not is_shadowed and any(dotted(each) == decorated for each in walk(function))
