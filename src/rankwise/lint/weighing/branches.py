"""Branches that are meant for one vendor or for an old torch, and that a port must leave as they are."""

import re
from collections.abc import Iterator, Sequence

import libcst as cst

from rankwise.lint.flags import Context
from rankwise.lint.options import DEFAULT_MIN_TORCH
from rankwise.lint.syntax.conditions import Basis, Fact, small_statements
from rankwise.lint.syntax.tree import Node, Tree, dotted, last_name, string, walk
from rankwise.lint.syntax.vendors import Vendor

_TORCH_VERSION = re.compile(
    r"torch(?:\.__version__|\w*?_(?:version|greater|less|g[et]_|l[et]_))", re.IGNORECASE
)
_RELEASE = re.compile(r"(?<![\d.])([12])(?:[._]|, ?)(\d+)")
_MOVES = frozenset({"to", "cpu", "half", "float", "bfloat16"})
_DTYPE = re.compile(r"torch\.(?:b?float16|float32|half|float)")
_SAYS_NEWER = re.compile(r">|at_least|greater|_g[et]_|after", re.IGNORECASE)
_SAYS_OLDER = re.compile(r"<|less|_l[et]_|before|older", re.IGNORECASE)


def is_for_old_torch(context: Context, node: Node) -> bool:
    """Whether the node runs only where torch is older than some release, or lacks some name."""
    conditions = context.conditions
    branches = (each for each in conditions.at(node) if each.origin is Basis.BRANCH)
    facts = (fact for condition in branches for fact in conditions.facts(condition))
    return any(_says_old(context.tree, fact) for fact in facts) or _follows_missing_name(context.tree, node)


def _says_old(tree: Tree, fact: Fact) -> bool:
    test = fact.test
    if isinstance(test, cst.Call) and dotted(test.func) == "hasattr" and len(test.args) == 2:
        owner, name = tree.qualified(test.args[0].value), string(test.args[1].value)
        is_generic = owner.startswith(("torch.amp", "torch.accelerator"))
        return not fact.holds and (
            is_generic or name in ("accelerator", "amp", "get_device_module", "autocast")
        )
    if isinstance(test, cst.BooleanOperation):
        return False
    code = tree.module.code_for_node(test)
    version, release = _TORCH_VERSION.search(code), _RELEASE.search(code)
    if not (version and release) or (int(release[1]), int(release[2])) > DEFAULT_MIN_TORCH:
        return False
    says_newer, says_older = bool(_SAYS_NEWER.search(code)), bool(_SAYS_OLDER.search(code))
    if isinstance(test, cst.Comparison) and release.start() < version.start():
        says_newer, says_older = says_older, says_newer
    return says_older if fact.holds else says_newer


def _follows_missing_name(tree: Tree, node: Node) -> bool:
    """Whether it is the `except AttributeError` of code that tries the generic form first."""
    handler = tree.enclosing(node, cst.ExceptHandler)
    attempt = tree.parent(handler) if handler else None
    if not (handler and handler.type and isinstance(attempt, cst.Try)):
        return False
    caught = {last_name(each) for each in walk(handler.type)}
    tried = {last_name(each) for each in walk(attempt.body)}
    is_generic = not tried.isdisjoint({"accelerator", "amp", "get_device_module"})
    return is_generic and not caught.isdisjoint({"AttributeError", "ImportError"})


def is_vendor_dispatch(context: Context, guard: Node) -> bool:
    """Whether the check is one arm of code that knows about other accelerators already."""
    tree, vendor = context.tree, context.vendor
    holder = next(
        above
        for above in tree.ancestors(guard)
        if isinstance(above, cst.Decorator | cst.BaseSmallStatement | cst.BaseStatement | cst.Module)
    )
    if not isinstance(holder, cst.If):
        return not isinstance(holder, cst.BaseCompoundStatement) and vendor.has_rival_in(holder)
    chain = _first_arm(tree, holder)
    siblings = small_statements(tree.parent(chain))
    index = siblings.index(chain)
    for branch in siblings[max(0, index - 1) : index + 2]:
        for arm in _arms(branch):
            # A neighbour that only skips another vendor says nothing about this check.
            if vendor.has_rival_in(arm.test) and (branch is chain or not _skips(arm)):
                return True
    return False


def is_in_vendor_chain(context: Context, node: Node) -> bool:
    """Whether the node is in an arm of a choice in which another accelerator has an arm of its own."""
    tree, vendor = context.tree, context.vendor
    for condition in context.conditions.at(node):
        arm = tree.parent(condition.test)
        if condition.origin is not Basis.BRANCH or not isinstance(arm, cst.If | cst.IfExp):
            continue
        chain = _arms(_first_arm(tree, arm))
        if any(each is not arm and _serves_a_rival(vendor, each) for each in chain):
            return True
        if not condition.holds and _serves_a_rival(vendor, arm):
            return True
        if (
            condition.holds
            and arm.orelse
            and vendor.is_asked_in(arm.test)
            and vendor.has_rival_in(arm.orelse)
        ):
            return True
    return False


def chooses_no_kernel(tree: Tree, guard: Node) -> bool:
    """Whether all that a check decides is a dtype, a device's index, where tensors go, or a test's sizes."""
    choice = next((each for each in tree.ancestors(guard) if isinstance(each, cst.If | cst.IfExp)), None)
    if choice is None or guard not in walk(choice.test):
        return False
    function = tree.enclosing(guard, cst.FunctionDef)
    is_in_test = function is not None and function.name.value.lstrip("_").startswith("test")
    return _is_harmless(tree, choice, takes_numbers=is_in_test)


def _is_harmless(tree: Tree, node: Node | None, *, takes_numbers: bool) -> bool:
    parts: Sequence[Node | None]
    if isinstance(node, cst.If | cst.IfExp):
        parts = (node.body, node.orelse)
    elif isinstance(node, cst.Else):
        parts = (node.body,)
    elif isinstance(node, cst.BaseSuite):
        parts = small_statements(node)
    elif isinstance(node, cst.Assign | cst.Expr | cst.Element):
        parts = (node.value,)
    elif isinstance(node, cst.List | cst.Tuple):
        parts = node.elements
    elif isinstance(node, cst.Call):
        return isinstance(node.func, cst.Attribute) and node.func.attr.value in _MOVES
    elif isinstance(node, cst.Attribute):
        return node.attr.value == "index" or bool(_DTYPE.fullmatch(tree.qualified(node)))
    elif isinstance(node, cst.Integer | cst.Float):
        return takes_numbers
    else:
        return node is None or dotted(node) == "None"
    return all(_is_harmless(tree, part, takes_numbers=takes_numbers) for part in parts)


def _serves_a_rival(vendor: Vendor, arm: cst.If | cst.IfExp) -> bool:
    return vendor.has_rival_in(arm.test) and vendor.has_rival_in(arm.body)


def _first_arm(tree: Tree, arm: Node) -> Node:
    while isinstance(above := tree.parent(arm), cst.If):
        arm = above
    return arm


def _arms(statement: Node | None) -> Iterator[cst.If]:
    while isinstance(statement, cst.If):
        yield statement
        statement = statement.orelse


def _skips(branch: cst.If) -> bool:
    return any(isinstance(each, cst.Name) and "skip" in each.value.lower() for each in walk(branch.body))
