"""A feature that every accelerator has, switched on for CUDA alone."""

from collections.abc import Iterator, Mapping

import libcst as cst

from rankwise.lint.conditions import Condition, Origin
from rankwise.lint.sites import Context, Site
from rankwise.lint.tree import Node, Tree, dotted, last_name, string

CODE = "cuda-gated-feature"
_PINNING, _AMP = "pinned memory", "mixed precision"
_FEATURES = {
    **dict.fromkeys(("pin_memory", "use_pinned_memory", "dataloader_pin_memory", "pinned"), _PINNING),
    **dict.fromkeys(("non_blocking", "use_non_blocking_copy"), "non-blocking copying"),
    **dict.fromkeys(("use_amp", "amp_enabled", "enable_amp"), _AMP),
    "fused": "the fused optimizer",
}


def check(context: Context, guards: Mapping[Node, Site]) -> Iterator[Site]:
    reported = set()
    for node, value, feature in _features(context.tree):
        for condition in _gates(context, node, value):
            found = [guards[each] for each in context.conditions.cuda_guards(condition) if each in guards]
            is_in_cuda_code = condition.test is not value and any(each.severity != "error" for each in found)
            if found and not is_in_cuda_code and condition.test not in reported:
                reported.add(condition.test)
                message = f"{feature} is switched off for every accelerator but CUDA"
                hint = "Ask torch.accelerator.is_available(), or whether the device's type is not 'cpu'."
                related = node if condition.test is not value else None
                yield Site(CODE, condition.test, message, hint, found[0].fix, related=related)


def _features(tree: Tree) -> Iterator[tuple[Node, cst.BaseExpression | None, str]]:
    for call in tree.all(cst.Call):
        called = last_name(call.func)
        if called in ("pin_memory", "record_stream"):
            yield call, None, _PINNING if called == "pin_memory" else "`record_stream`"
        for given in call.args:
            keyword = last_name(given.keyword)
            if keyword in _FEATURES:
                yield given, given.value, _FEATURES[keyword]
            elif keyword == "enabled" and called in ("autocast", "GradScaler"):
                yield given, given.value, _AMP
    for entry in tree.all(cst.DictElement):
        if feature := _FEATURES.get(string(entry.key) or ""):
            yield entry, entry.value, feature
    for target, value in tree.assignments:
        if feature := _FEATURES.get(last_name(target).lower().lstrip("_")):
            yield target, value, feature


def _gates(context: Context, node: Node, value: cst.BaseExpression | None) -> Iterator[Condition]:
    """The conditions without which the feature is off."""
    nearest = next(context.conditions.at(node), None)
    if nearest and nearest.origin is not Origin.BRANCH:
        nearest = None
    if value is None or dotted(value) == "True":
        yield from filter(None, [nearest])
    elif dotted(value) == "False":
        yield from [nearest._replace(holds=not nearest.holds)] if nearest else []
    elif last_name(value).lower().lstrip("_") not in _FEATURES:  # Otherwise it is reported where it is set.
        if isinstance(value, cst.IfExp) and dotted(value.orelse) in ("False", "None"):
            value = value.test
        yield Condition(value, True, Origin.BRANCH)
