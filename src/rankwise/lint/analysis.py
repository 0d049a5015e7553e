"""Runs the rules on one file, and weighs what they found against each other."""

import functools
from collections.abc import Iterator

import libcst as cst

from rankwise.lint.flags import Context, Flag, Role
from rankwise.lint.guards import Pins, cuda_dependencies, is_vendor_dispatch
from rankwise.lint.rules import PORTING_RULES, RULES_BY_CODE, gated_features
from rankwise.lint.rules.literals import cuda_strings, is_only_a_word
from rankwise.lint.suppressions import Suppressions
from rankwise.lint.syntax.tree import Node, last_name, string
from rankwise.lint.syntax.usage import compared_with


def find_flags(context: Context, codes: frozenset[str]) -> list[Flag]:
    suppressions = Suppressions(context.tree)
    flags = _Porting(context, codes, suppressions).flags()
    flags += [flag for code, rule in RULES_BY_CODE.items() if code in codes for flag in rule(context)]
    return [
        flag
        for flag in flags
        if flag.code in codes and not suppressions.covers(flag.code, flag.anchor or flag.node)
    ]


class _Porting:
    """A guard may be ported only together with everything that it protects."""

    def __init__(self, context: Context, codes: frozenset[str], suppressions: Suppressions) -> None:
        self._context = context
        self._tree = tree = context.tree
        self._codes = codes
        self._found = [flag for rule in PORTING_RULES for flag in rule(context)]
        self._guards = {flag.node: flag for flag in self._found if flag.role is Role.GUARD}
        self._suppressed = {
            flag.node
            for flag in self._found
            if flag.role is not Role.OTHER and suppressions.covers(flag.code, flag.anchor or flag.node)
        }
        self._dispatches = {guard for guard in self._guards if is_vendor_dispatch(tree, guard)}

    def flags(self) -> list[Flag]:
        for flag in self._found:
            if flag.node in self._suppressed:
                flag.fix = None
        reported = [flag for flag in self._found if self._is_reported(flag)]
        guards = [flag for flag in reported if flag.role is Role.GUARD and flag.node not in self._dispatches]
        gated = list(gated_features.check(self._context, {flag.node: flag for flag in guards}))
        self._settle_comparisons(reported, {guard.node for _, guard in gated})
        self._hold_back_guards(reported)
        return [*reported, *(flag for flag, _ in gated)]

    @functools.cached_property
    def _needed(self) -> dict[Node, Node]:
        """Each guard of code that really needs CUDA, with that code."""
        if not self._guards:
            return {}
        pins = Pins(self._context, self._guards)
        pins.add(flag.node for flag in self._found if flag.role is Role.CUDA_ONLY)
        pins.add(cuda_dependencies(self._tree))
        pins.add(flag.node for flag in self._found if flag.role is Role.USE and flag.node in self._suppressed)
        if settings := [node for node, name in self._tree.imported if name.startswith("torch.backends.cud")]:
            uses = (flag.node for flag in self._found if flag.role is Role.USE)
            pins.add_settings(settings, {guard for use in uses for guard in self._guards_around(use)})
        return pins.causes

    def _guards_around(self, node: Node) -> Iterator[Node]:
        conditions = self._context.conditions
        return (guard for condition in conditions.at(node) for guard in conditions.cuda_guards(condition))

    def _is_reported(self, flag: Flag) -> bool:
        """Code below a guard that stays is meant for CUDA, so only the guard and its cause are shown."""
        if self._is_for_old_torch(flag.node):
            return False
        if flag.node in self._dispatches:
            flag.fix, flag.severity = None, "warning"
            flag.hint = "Other accelerators are listed beside it; torch.accelerator would cover them all."
            return self._tree.qualified(flag.node).startswith("torch.cuda.")
        around = set(self._guards_around(flag.node))
        is_dispatched = not around.isdisjoint(self._dispatches)
        is_sheltered = any(guard in self._needed or guard in self._suppressed for guard in around)
        if flag.role is Role.OTHER:
            flag.fix = None if is_dispatched or is_sheltered else flag.fix
            return True
        if flag.role is Role.CUDA_ONLY and is_sheltered:
            flag.severity = "warning"
            flag.hint = "A check for CUDA protects it, so other accelerators go without."
            return not is_dispatched
        if is_dispatched or is_sheltered:
            return False
        if flag.role is Role.GUARD and (cause := self._needed.get(flag.node)):
            flag.fix, flag.severity, flag.related = None, "warning", cause
            flag.hint = f"It stays, because {self._describe(cause)} needs CUDA."
        return True

    def _is_for_old_torch(self, node: Node) -> bool:
        """Whether it is the `else` of `hasattr(torch, "accelerator")`."""
        conditions = self._context.conditions
        facts = (fact for condition in conditions.at(node) for fact in conditions.facts(condition))
        asked = (fact.test for fact in facts if not fact.holds and isinstance(fact.test, cst.Call))
        return any(string(given.value) == "accelerator" for call in asked for given in call.args)

    def _describe(self, node: Node) -> str:
        code = " ".join(self._tree.code(node).split())
        return (
            f"`{code if len(code) < 60 else last_name(node)}` on line {self._tree.position(node).start.line}"
        )

    def _settle_comparisons(self, flags: list[Flag], feature_gates: set[Node]) -> None:
        """`x.is_cuda` may choose a kernel. It is safe in a test's assertion, or around portable work."""
        ported = feature_gates | {
            guard
            for flag in flags
            if flag.fix and self._tree.qualified(flag.node).startswith("torch.cuda.")
            for guard in self._guards_around(flag.node)
        }
        for flag in flags:
            is_comparison = compared_with(self._tree, flag.node) or last_name(flag.node) == "is_cuda"
            is_open = flag.role is Role.GUARD and is_comparison and flag.node not in ported
            if is_open and flag.fix and not self._context.is_test_assertion(flag.node):
                flag.fix.unsafe("the comparison may choose code that needs CUDA")

    def _hold_back_guards(self, flags: list[Flag]) -> None:
        """Porting a guard while the code below still names CUDA would turn a skip into a crash."""
        pins = Pins(self._context, self._guards)
        pins.add(flag.node for flag in flags if flag.role is Role.USE and not self._will_be_fixed(flag))
        pins.add(self._unexplained_strings())
        for flag in flags:
            if flag.role is Role.GUARD and flag.fix and (cause := pins.causes.get(flag.node)):
                flag.fix.unsafe(f"{self._describe(cause)} must be ported first")

    def _will_be_fixed(self, flag: Flag) -> bool:
        fix = flag.fix
        if fix is None or fix.obstacle or flag.code not in self._codes:
            return False
        return not fix.doubt or self._context.options.unsafe_fixes

    def _unexplained_strings(self) -> Iterator[Node]:
        """A "cuda" that is passed to some function may be a device, though no rule can tell."""
        tree = self._tree
        known = {flag.node for flag in self._found}
        backends = (text for text in tree.all(cst.SimpleString) if string(text) == "nccl")
        for text in (*cuda_strings(tree), *backends):
            if text not in known and not is_only_a_word(tree, text) and compared_with(tree, text) is None:
                yield text
