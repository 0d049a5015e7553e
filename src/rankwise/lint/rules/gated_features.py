"""A feature that every accelerator has, switched on for CUDA alone."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import libcst as cst

from rankwise.lint.flags import Context, Flag
from rankwise.lint.syntax.conditions import Basis, Condition
from rankwise.lint.syntax.tree import Node, Tree, argument, dotted, last_name, string

_AMP = "mixed precision"
_FEATURES = {
    "pinned memory": re.compile(r"pin_?mem|pinned_mem|^(use|is)_pinned$", re.IGNORECASE),
    "non-blocking copying": re.compile("non_blocking", re.IGNORECASE),
    _AMP: re.compile("^_?(use_amp|amp_enabled|enable_amp)$", re.IGNORECASE),
}
_METHODS = {"pin_memory": "pinned memory", "record_stream": "`record_stream`"}
_KEYWORDS = {
    **{(name, "enabled"): _AMP for name in ("autocast", "GradScaler")},
    **{(name, "fused"): "the fused optimizer" for name in ("Adagrad", "Adam", "AdamW", "SGD")},
}


class _Gate(NamedTuple):
    feature: str
    condition: Condition
    """Without it the feature is off."""
    use: Node | None = None
    """The feature's place, if the condition is that of a branch around it."""


def check(context: Context, guards: Mapping[Node, Flag]) -> Iterator[tuple[Flag, Flag]]:
    """Each finding, with the finding of the check for CUDA that is to blame."""
    reported = set()
    for feature, condition, use in (*_gates(context), *_flags_beside_checks(context)):
        found = [guards[each] for each in context.conditions.vendor_guards(condition) if each in guards]
        is_in_cuda_code = use is not None and any(guard.severity != "error" for guard in found)
        statement = context.tree.statement(condition.test)
        if found and not is_in_cuda_code and (key := (statement, found[0].node)) not in reported:
            reported.add(key)
            message = f"{feature} is switched off for every accelerator but {context.vendor.label}"
            hint = "Ask torch.accelerator.is_available(), or whether the device's type is not 'cpu'."
            yield (
                Flag("cuda-gated-feature", condition.test, message, hint, found[0].fix, related=use),
                found[0],
            )


def float32_autocast(context: Context) -> Iterator[Flag]:
    tree = context.tree
    for node, name in tree.imported:
        call = tree.call_of(node) if name in ("torch.autocast", "torch.amp.autocast") else None
        dtype = call and argument(call, 1, "dtype")
        if not (call and dtype and tree.qualified(dtype.value) in ("torch.float32", "torch.float")):
            continue
        enabled = argument(call, 2, "enabled")
        is_off = enabled is not None and dotted(enabled.value) == "False"
        is_guarded = any(map(context.conditions.vendor_guards, context.conditions.at(call)))
        if not is_off and not is_guarded:
            message = "only CUDA casts to float32 in autocast; other devices switch autocast off instead"
            hint = "Use enabled=False, and cast the inputs with .float()."
            yield Flag("cuda-gated-feature", node, message, hint, severity="warning")


def _feature(name: str | None) -> str:
    return next((feature for feature, names in _FEATURES.items() if names.search(name or "")), "")


def _settings(tree: Tree) -> Iterator[tuple[str, Node, cst.BaseExpression | None]]:
    """Each feature's place, and the value that it is given unless the place is a call."""
    for call in tree.all(cst.Call):
        called = last_name(call.func)
        yield _METHODS.get(called, ""), call, None
        for given in call.args:
            keyword = last_name(given.keyword)
            yield _KEYWORDS.get((called, keyword)) or _feature(keyword), given, given.value
    for entry in tree.all(cst.DictElement):
        yield _feature(string(entry.key)), entry, entry.value
    for target, value in tree.assignments:
        yield _feature(last_name(target)), target, value


def _gates(context: Context) -> Iterator[_Gate]:
    for feature, node, value in _settings(context.tree):
        if not feature or _feature(last_name(value)):  # A flag is reported where it is set.
            continue
        if value is not None and dotted(value) not in ("True", "False"):
            if isinstance(value, cst.IfExp) and dotted(value.orelse) in ("False", "None"):
                value = value.test
            yield _Gate(feature, Condition(value, True, Basis.BRANCH))
        elif (nearest := next(context.conditions.at(node), None)) and nearest.origin is Basis.BRANCH:
            is_off = dotted(value) == "False"
            yield _Gate(feature, nearest._replace(holds=nearest.holds != is_off), node)


def _flags_beside_checks(context: Context) -> Iterator[_Gate]:
    """`if pin_memory and torch.cuda.is_available()`, or the same with `not`."""
    for branch in context.tree.all(cst.If):
        facts = context.conditions.facts(Condition(branch.test, True, Basis.BRANCH))
        features = [_feature(last_name(fact.test)) for fact in facts if fact.holds]
        others = [fact.test for fact in facts if branch.test in context.tree.ancestors(fact.test)]
        for feature in filter(None, features):
            for test in others:
                if not _feature(last_name(test)):
                    yield _Gate(feature, Condition(test, True, Basis.BRANCH))
