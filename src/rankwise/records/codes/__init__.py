"""What each finding code means. One module for each part, with its `PART` title and its `CODES`."""

import functools
import importlib
import pkgutil

from rankwise.records.codes.code import Code


@functools.cache
def codes_by_part() -> dict[str, tuple[Code, ...]]:
    names = [module.name for module in pkgutil.iter_modules(__path__) if module.name != "code"]
    modules = [importlib.import_module(f"{__name__}.{name}") for name in names]
    return {module.PART: module.CODES for module in modules}


def code_names() -> frozenset[str]:
    return frozenset(code.name for codes in codes_by_part().values() for code in codes)
