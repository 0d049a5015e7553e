"""Rewords the reason of a skip whose guard is being ported, so that it does not go on naming the vendor."""

import re
from collections.abc import Mapping

import libcst as cst

from rankwise.lint.editing.fixes import Fix
from rankwise.lint.flags import Context
from rankwise.lint.syntax.tree import Node, walk


def reword_skips(context: Context, ported: Mapping[Node, Fix]) -> None:
    """`ported` has each guard that is about to be fixed. The new words become part of its fix."""
    tree = context.tree
    # A version, a module or a variable is no word for the device: "CUDA 12", `torch.cuda`, `CUDA_HOME`.
    mention = re.compile(
        rf"(?P<article>\ban? )?(?:(?:NVIDIA|Intel) )?(?<![\w.]){context.vendor.device}"
        r"(?![\w:]|\.\w| ?[\d<>=])(?:[- ](?:capable|enabled))?(?: (?:GPU|device)(?P<plural>s)?\b)?",
        re.IGNORECASE,
    )
    for skip in context.conditions.skips_in_file:
        guards = context.conditions.vendor_guards(skip.condition)
        if not (skip.reason and guards and all(guard in ported for guard in guards)):
            continue
        for text in walk(skip.reason):
            if isinstance(text, cst.SimpleString | cst.FormattedStringText):
                start = tree.span(text)[0]
                for found in mention.finditer(text.value):
                    ported[guards[0]].reword(start + found.start(), start + found.end(), _generic(found))


def _generic(mention: re.Match[str]) -> str:
    article = f"{mention['article'][0]}n " if mention["article"] else ""
    return f"{article}accelerator{mention['plural'] or ''}"
