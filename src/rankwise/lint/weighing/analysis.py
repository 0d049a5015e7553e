"""Runs the rules on one file, and weighs what they found against each other."""

from rankwise.lint.flags import Context, Flag
from rankwise.lint.rules import RULES_BY_CODE
from rankwise.lint.suppressions import Suppressions
from rankwise.lint.syntax.vendors import XPU
from rankwise.lint.weighing.porting import Porting


def find_flags(context: Context, codes: frozenset[str]) -> list[Flag]:
    tree = context.tree
    suppressions = Suppressions(tree)
    flags = Porting(context, codes, suppressions).flags()
    if any(word in tree.text.lower() for word in XPU):
        flags += Porting(Context(tree, context.options, XPU), codes, suppressions).flags()
    flags += [flag for code, rule in RULES_BY_CODE.items() if code in codes for flag in rule(context)]
    return [
        flag
        for flag in flags
        if flag.code in codes and not suppressions.covers(flag.code, flag.anchor or flag.node)
    ]
