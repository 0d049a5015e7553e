"""Which findings are switched off in this process, and which installed packages are the user's own.

A rule is a code, or a code and a package, as in `stream-race:lightning`.
"""

import contextlib
import threading
from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from rankwise.records.codes import code_names
from rankwise.records.finding import Finding
from rankwise.support.errors import UsageError
from rankwise.support.frames import MACHINERY_PACKAGES, counting_as_own, is_in_package, top_package
from rankwise.support.suggest import unknown_name

_lock = threading.Lock()
_from_settings: frozenset[str] = frozenset()
_from_blocks: Counter[str] = Counter()
_ignored: frozenset[str] = frozenset()


def known_codes(names: Iterable[str]) -> frozenset[str]:
    codes = frozenset(str(name).strip().lower().replace("_", "-") for name in names)
    for unknown in sorted(codes - code_names()):
        raise unknown_name("finding code", unknown, code_names())
    return codes


def ignore_rules(texts: Iterable[str]) -> frozenset[str]:
    """Checked, and in one spelling."""
    rules = set()
    for text in texts:
        name, colon, package = str(text).partition(":")
        (code,) = known_codes([name])
        rules.add(f"{code}:{package_name(package)}" if colon else code)
    return frozenset(rules)


def package_name(text: str) -> str:
    """The name as it is imported. `Liger-Kernel` will do for `liger_kernel`."""
    name = text.strip().lower().replace("-", "_")
    if not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"{text!r} is not the name of a package; give it as it is imported, such as 'mylib'")
    return name


def own_package_name(text: str) -> str:
    name = package_name(text)
    if top_package(name) in MACHINERY_PACKAGES:
        raise UsageError(f"{text.strip()} runs your code and cannot be among `packages`")
    return name


def ignored_codes() -> frozenset[str]:
    """All the rules in force. A code is among them only if it is off for every package."""
    return _ignored


def rules_of_blocks() -> frozenset[str]:
    return frozenset(+_from_blocks)


def is_ignored(finding: Finding, rules: Collection[str] | None = None) -> bool:
    """By the rules in force, unless others are given."""
    for rule in _ignored if rules is None else rules:
        code, _, package = rule.partition(":")
        if code != finding.code:
            continue
        if not package or any(is_in_package(module, package) for module in finding.responsible_modules):
            return True
    return False


@contextlib.contextmanager
def under_settings(packages: Iterable[str], rules: Iterable[str]) -> Iterator[None]:
    """Put this process under a project's `packages` and `ignore`, in place of any that it inherited."""
    before = _from_settings
    with counting_as_own(map(own_package_name, packages)):
        _replace_settings(ignore_rules(rules))
        try:
            yield
        finally:
            _replace_settings(before)


@contextlib.contextmanager
def ignore(*codes: str) -> Iterator[None]:
    """Switch finding codes off for a block. It covers every thread, since backward runs on its own.

    `"stream-race:lightning"` switches a code off only where that package is responsible.
    """
    rules = ignore_rules(codes)
    _count_blocks(rules, 1)
    try:
        yield
    finally:
        _count_blocks(rules, -1)


def _replace_settings(rules: frozenset[str]) -> None:
    global _from_settings, _ignored
    with _lock:
        _from_settings = rules
        _ignored = _from_settings.union(+_from_blocks)


def _count_blocks(rules: frozenset[str], step: int) -> None:
    global _ignored
    with _lock:
        _from_blocks.update(dict.fromkeys(rules, step))
        _ignored = _from_settings.union(+_from_blocks)
