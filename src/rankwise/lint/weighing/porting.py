"""Weighs what the porting rules found for one vendor, so that no port is left half done.

Each finding is first sorted by where it stands. Code for an old torch, in a chain of vendors, or below a
guard that must stay is left alone. Then fixes are held back until none depends on code that is not fixed.
"""

import functools
import re
from collections.abc import Iterator

import libcst as cst

from rankwise.lint.flags import Context, Flag, Role
from rankwise.lint.rules import PORTING_RULES, gated_features, mocks
from rankwise.lint.rules.literals import device_strings, is_only_a_word
from rankwise.lint.suppressions import Suppressions
from rankwise.lint.syntax.conditions import Basis
from rankwise.lint.syntax.tree import Node, last_name, string, walk
from rankwise.lint.syntax.usage import compared_with
from rankwise.lint.syntax.vendors import CUDA
from rankwise.lint.weighing import branches
from rankwise.lint.weighing.guards import Pins, dependencies
from rankwise.lint.weighing.origins import origins
from rankwise.lint.weighing.reasons import reword_skips

_GENERIC_NAME = re.compile(r"accelerator|get_device_module|^torch_device$|^DEVICE_TYPE$")


class Porting:
    def __init__(self, context: Context, codes: frozenset[str], suppressions: Suppressions) -> None:
        self._context = context
        self._tree = context.tree
        self._vendor = context.vendor
        self._codes = codes
        self._found = [flag for rule in PORTING_RULES for flag in rule(context)]
        self._guards = {flag.node: flag for flag in self._found if flag.role is Role.GUARD}
        self._uses = [flag for flag in self._found if flag.role is Role.USE]
        self._suppressed = {
            flag.node
            for flag in self._found
            if flag.role is not Role.OTHER and suppressions.covers(flag.code, flag.anchor or flag.node)
        }
        self._dispatches = {guard for guard in self._guards if branches.is_vendor_dispatch(context, guard)}

    def flags(self) -> list[Flag]:
        for flag in self._found:
            if flag.node in self._suppressed:
                flag.fix = None
        reported = [flag for flag in self._found if self._is_reported(flag)]
        guards = [flag for flag in reported if flag.role is Role.GUARD and flag.node not in self._dispatches]
        gated = list(gated_features.check(self._context, {flag.node: flag for flag in guards}))
        self._settle_comparisons(reported, {guard.node for _, guard in gated})
        self._hold_back_for_mocks(reported)
        while True:
            ported = [flag for flag in reported if self._will_be_fixed(flag)]
            self._hold_back_compared_values(ported)
            self._hold_back_guards(reported)
            if all(map(self._will_be_fixed, ported)):
                break
        self._hold_back_beside_guards(ported)
        reword_skips(self._context, {flag.node: flag.fix for flag in ported if flag.fix})
        return [*reported, *(flag for flag, _ in gated), *self._skips_through_variables(reported)]

    @functools.cached_property
    def _needed(self) -> dict[Node, Node]:
        """Each guard of code that really needs the vendor, with that code."""
        if not self._guards:
            return {}
        pins = Pins(self._context, self._guards)
        pins.add(flag.node for flag in self._found if flag.role is Role.VENDOR_ONLY)
        pins.add(dependencies(self._context))
        pins.add(flag.node for flag in self._uses if flag.node in self._suppressed)
        if settings := [node for node, name in self._tree.imported if name.startswith("torch.backends.cud")]:
            pins.add_settings(
                settings, {guard for use in self._uses for guard in self._guards_around(use.node)}
            )
        return pins.causes

    @functools.cached_property
    def _is_extra_vendor(self) -> bool:
        """Whether the file serves other devices too, so that its checks for XPU are special cases.

        Those for CUDA never are, since people write CUDA when they mean any accelerator.
        """
        if self._vendor is CUDA or not self._found:
            return False
        is_generic = any(_GENERIC_NAME.search(name.value) for name in self._tree.all(cst.Name))
        return is_generic or self._vendor.has_rival_in(self._tree.module) or not self._uses

    def _guards_around(self, node: Node, origin: Basis | None = None) -> Iterator[Node]:
        conditions = self._context.conditions
        for condition in conditions.at(node):
            if origin in (None, condition.origin):
                yield from conditions.vendor_guards(condition)

    def _is_reported(self, flag: Flag) -> bool:
        """Code below a guard that stays is meant as it is, so only the guard and its cause are shown."""
        if branches.is_for_old_torch(self._context, flag.node):
            return False
        if flag.node in self._dispatches:
            flag.leave("Other accelerators are listed beside it; torch.accelerator would cover them all.")
            return self._tree.qualified(flag.node).startswith("torch.cuda.")
        around = set(self._guards_around(flag.node))
        if self._is_extra_vendor and (
            around or flag.role is Role.GUARD or self._is_named_for_vendor(flag.node)
        ):
            flag.leave(f"It stays, because the test may be meant for {self._vendor.label} alone.")
            return flag.role is Role.GUARD and flag.node in self._context.conditions.skip_guards
        is_dispatched = not around.isdisjoint(self._dispatches)
        is_sheltered = any(guard in self._needed or guard in self._suppressed for guard in around)
        if flag.role is Role.VENDOR_ONLY and is_sheltered:
            flag.leave(f"A check for {self._vendor.label} protects it, so other accelerators go without.")
            return not is_dispatched
        if is_dispatched or is_sheltered:
            flag.fix = None
            return flag.role is Role.OTHER
        if branches.is_in_vendor_chain(self._context, flag.node):
            flag.leave("It is one arm of a chain of vendors; torch.accelerator would cover them all.")
            return self._vendor is CUDA
        if flag.role is Role.GUARD and (cause := self._needed.get(flag.node)):
            flag.leave(f"It stays, because {self._describe(cause)} needs {self._vendor.label}.")
            flag.related = cause
        return True

    def _skips_through_variables(self, flags: list[Flag]) -> Iterator[Flag]:
        """One test can keep `HAS_CUDA = torch.cuda.is_available()` as it is, and so skip all the rest."""
        staying = {flag.node for flag in flags if flag.node in self._needed}
        conditions = self._context.conditions
        for skip in conditions.skips_in_file if staying else ():
            test = skip.condition.test
            for guard in staying.intersection(conditions.vendor_guards(skip.condition)).difference(
                walk(test)
            ):
                message = f"the test is skipped on every other accelerator, through {self._describe(guard)}"
                hint = (
                    f"Ask torch.accelerator.is_available() here, unless this test needs {self._vendor.label}."
                )
                yield Flag(self._guards[guard].code, test, message, hint, severity="warning", related=guard)

    def _is_named_for_vendor(self, node: Node) -> bool:
        holders = (
            each for each in self._tree.ancestors(node) if isinstance(each, cst.FunctionDef | cst.ClassDef)
        )
        is_asked = any(self._vendor.is_asked_in(each.test) for each in self._context.conditions.at(node))
        return is_asked or any(self._vendor.device in holder.name.value.lower() for holder in holders)

    def _describe(self, node: Node) -> str:
        code = " ".join(self._tree.code(node).split())
        return (
            f"`{code if len(code) < 60 else last_name(node)}` on line {self._tree.position(node).start.line}"
        )

    def _settle_comparisons(self, flags: list[Flag], feature_gates: set[Node]) -> None:
        """`x.is_cuda` may choose a kernel. It is safe in an assertion or a skip, and around portable work."""
        ported = feature_gates | self._context.conditions.skip_guards
        ported.update(guard for guard in self._guards if branches.chooses_no_kernel(self._tree, guard))
        for flag in flags:
            is_work = flag.role is Role.USE or self._tree.qualified(flag.node).startswith(self._vendor.module)
            if flag.fix and is_work:
                ported.update(self._guards_around(flag.node))
        for flag in flags:
            is_comparison = compared_with(self._tree, flag.node) or last_name(flag.node) in (
                "is_cuda",
                "is_xpu",
            )
            is_open = flag.role is Role.GUARD and is_comparison and flag.node not in ported
            if is_open and flag.fix and not self._context.is_test_assertion(flag.node):
                flag.fix.unsafe(f"the comparison may choose code that needs {self._vendor.label}")

    def _hold_back_for_mocks(self, flags: list[Flag]) -> None:
        """A test that mocks CUDA and then names another device would reach that device for real."""
        strings = {*device_strings(self._tree, self._vendor)}
        for target in mocks.targets(self._context):
            for scope in self._reach_of_mock(target):
                inside = strings.intersection(walk(scope))
                for flag in flags:
                    if flag.fix and flag.node in inside:
                        flag.fix.obstacle = f"the mock {self._describe(target)} must be ported with it"

    def _reach_of_mock(self, target: Node) -> list[Node]:
        """The function or class that holds the mock, and the tests that get it from set-up or a fixture."""
        tree = self._tree
        holders = (
            each for each in tree.ancestors(target) if isinstance(each, cst.FunctionDef | cst.ClassDef)
        )
        holder = next(holders, None)
        if holder is None:
            return [tree.statement(target)]
        if holder.name.value.lower().replace("_", "").startswith("setup"):
            return [tree.parent(holder)]
        users = (each for each in tree.all(cst.Param) if each.name.value == holder.name.value)
        return [holder, *(tree.parent(tree.parent(user)) for user in users)]

    @functools.cached_property
    def _chooses_placement(self) -> set[Node]:
        """The checks in whose own branch something is put on the device, by its old name or its new one."""
        new_names = {"DEVICE_TYPE", self._context.vocabulary.constant[0], self._context.options.device}
        places = [use.node for use in self._uses]
        places += [name for name in self._tree.all(cst.Name) if name.value in new_names]
        return {guard for place in places for guard in self._guards_around(place, Basis.BRANCH)}

    def _hold_back_compared_values(self, ported: list[Flag]) -> None:
        """If `device` is ported and `device == "cuda"` is not, the code takes the CPU's path and passes."""
        fixed = {flag.node for flag in ported}
        for text in device_strings(self._tree, self._vendor):
            value = compared_with(self._tree, text) or self._matched_with(text)
            if value is None or text in fixed or text in self._dispatches:
                continue
            if text in self._chooses_placement or self._is_only_compared(value):
                sources = origins(self._tree, value)
                for flag in ported:
                    if flag.fix and flag.role is Role.USE and flag.node in sources:
                        line = self._tree.position(text).start.line
                        flag.fix.obstacle = f"the comparison on line {line} depends on it, and is not ported"

    def _matched_with(self, text: Node) -> Node | None:
        """The subject of a `match` in which the text is a case, and no other vendor has one."""
        match = self._tree.enclosing(text, cst.Match)
        if match is None or not isinstance(self._tree.parent(text), cst.MatchValue):
            return None
        return None if any(self._vendor.has_rival_in(case.pattern) for case in match.cases) else match.subject

    def _is_only_compared(self, value: Node) -> bool:
        """Then whatever is put on the device depends on the comparison: the name goes nowhere without it."""
        tree = self._tree
        reads = tree.references(value) if isinstance(value, cst.Name) else []
        for read in reads:
            is_compared = read is value or compared_with(tree, read) is not None
            guards = self._guards_around(read, Basis.BRANCH)
            if not is_compared and all(compared_with(tree, guard) is not value for guard in guards):
                return False
        return bool(reads)

    def _hold_back_guards(self, flags: list[Flag]) -> None:
        """Porting a guard while the code below still names CUDA turns a skip into a crash or a CPU run."""
        mocked = list(mocks.targets(self._context))
        choices = self._chooses_placement - self._dispatches if self._guards else set()
        pins = Pins(self._context, self._guards)
        for flag in flags:
            is_placement = flag.role is Role.USE or flag.node in choices
            if is_placement and flag.node not in mocked and not self._will_be_fixed(flag):
                pins.add([flag.node])
        pins.add(self._unexplained_strings())
        pins.add(mocked)
        for flag in flags:
            if flag.role is Role.GUARD and flag.fix and (cause := pins.causes.get(flag.node)):
                # A call under its own mock is ported to the device's module, where the mock still meets it.
                is_mocked = cause in mocked and self._tree.statement(cause) in self._tree.ancestors(flag.node)
                if not is_mocked:
                    flag.fix.unsafe(f"{self._describe(cause)} must be ported first")

    def _hold_back_beside_guards(self, ported: list[Flag]) -> None:
        """`torch.cuda.is_available() and torch.cuda.is_bf16_supported()` is ported whole or not at all."""
        conditions = self._context.conditions
        for flag in ported:
            condition = next(conditions.at(flag.node), None) if flag.role is Role.USE else None
            if condition is None or not isinstance(self._tree.parent(condition.test), cst.BooleanOperation):
                continue
            for guard in conditions.vendor_guards(condition):
                if flag.fix and guard in self._guards and not self._will_be_fixed(self._guards[guard]):
                    flag.fix.unsafe(f"{self._describe(guard)} must be ported with it")

    def _will_be_fixed(self, flag: Flag) -> bool:
        fix = flag.fix
        if fix is None or fix.obstacle or flag.code not in self._codes:
            return False
        return not fix.doubt or self._context.options.unsafe_fixes

    def _unexplained_strings(self) -> Iterator[Node]:
        """A "cuda" that is passed to some function may be a device, though no rule can tell."""
        tree = self._tree
        known = {flag.node for flag in self._found}
        backends = (text for text in tree.all(cst.SimpleString) if string(text) == self._vendor.backend)
        for text in (*device_strings(tree, self._vendor), *backends):
            if text not in known and not is_only_a_word(tree, text) and compared_with(tree, text) is None:
                yield text
