"""Recognises the imported functions, flags and decorators through which a test asks for one vendor."""

import enum
import re
from pathlib import Path

import libcst as cst

from rankwise.lint import project
from rankwise.lint.syntax.conditions import Basis, way_out
from rankwise.lint.syntax.tree import Node, Tree, last_name, walk
from rankwise.lint.syntax.vendors import CUDA, Vendor

_DEMANDS = re.compile(r"_?(?:requires?|needs?|only|skip_?unless|skip_?if_?not?)(?!_?non?_)", re.IGNORECASE)
_GPU = re.compile(r"(?<![a-z])gpus?(?![a-z])", re.IGNORECASE)
_CAPABILITY = re.compile(
    r"(?:^|_)(?:is|has|requires?)_(?:cuda_)?(?:sm_?(?:at_least|\d\d)|ampere|hopper|blackwell|[ah]100)"
    r"|^SM\d+OrLater$",
    re.IGNORECASE,
)
_DOCSTRING = re.compile(r'""".*?"""', re.DOTALL)
_CONDITION = re.compile(r"\b(?:if\b|skipUnless\(|skip[iI]f\()\s*(?:not )?([^\n,:]*)")
_TORCH_FLAGS = frozenset({"TEST_MULTIGPU", "RUN_CUDA_MULTI_GPU"})
_PLAIN_DEMAND = re.compile(r"requires?_(?:torch_)?(?P<count>multi_|single_)?(?:gpu|cuda|xpu)")
_TWINS = {
    None: ("require_torch_accelerator", "require_accelerator", "requires_accelerator", "require_non_cpu"),
    "multi_": ("require_torch_multi_accelerator", "require_multi_accelerator", "require_multi_device"),
    "single_": ("require_single_accelerator", "require_single_device"),
}
_OFFERED_BY_LIBRARY = {
    "transformers": "require_torch_accelerator require_torch_multi_accelerator",
    "diffusers": "require_torch_accelerator require_torch_multi_accelerator",
    "accelerate": "require_non_cpu require_multi_device require_single_device",
}


class Helper(enum.Enum):
    CHECK = enum.auto()
    """Is true where the vendor's device is, as `is_cuda_available()` and `TEST_CUDA` are."""
    DECORATOR = enum.auto()
    """Skips a test elsewhere, as `require_torch_gpu` does."""
    CAPABILITY = enum.auto()
    """Is true on some of NVIDIA's cards and false elsewhere, as `is_sm_at_least_89()` is."""


def helper_named(name: str, vendor: Vendor) -> Helper | None:
    word = vendor.device
    check = rf"_?(?:(?:is|has|have|test|run)_(?:torch_)?{word}(?:_available)?|{word}(?:_is)?_available)"
    if re.fullmatch(check, name, re.IGNORECASE) and not name.startswith(("test_", "run_")):
        return Helper.CHECK
    if vendor is CUDA and _CAPABILITY.search(name):
        return Helper.CAPABILITY
    if demand := _DEMANDS.match(name):
        rest = name[demand.end() :]
        is_named = word in rest.lower() or (vendor is CUDA and _GPU.search(rest))
        if is_named and not vendor.has_rival_named_in(name):
            return Helper.DECORATOR
    return None


def helper_at(tree: Tree, node: Node, vendor: Vendor) -> Helper | None:
    """What kind of helper an imported name is, if any."""
    qualified = tree.qualified(node)
    name = qualified.rpartition(".")[2]
    is_torchs = qualified.startswith("torch.")
    if (is_torchs and not qualified.startswith("torch.testing.")) or tree.is_variable(node):
        return None
    if is_torchs and name in _TORCH_FLAGS and vendor is CUDA:
        return Helper.CHECK
    helper = helper_named(name, vendor)
    if helper is Helper.CAPABILITY and not _is_safe_anywhere(tree, node):
        return None
    if helper is Helper.DECORATOR and vendor.device not in name.lower():
        # A "GPU" may be any accelerator, as it is to torch. Only the source can tell.
        source = project.definition_text(qualified, tree.path)
        if is_torchs or (source and "cuda" not in source):
            return None
    return helper


def is_plain_check(qualified: str, importer: Path, vendor: Vendor, *, is_called: bool) -> bool:
    """Whether a flag, or a function without arguments, says only that the vendor has a device."""
    name = qualified.rpartition(".")[2]
    if qualified.startswith("torch.testing."):
        return name == f"TEST_{vendor.label}"
    source = _DOCSTRING.sub("", project.definition_text(qualified, importer))
    head = rf"def {name}\(\)(?: -> bool)?:\s*return" if is_called else f"{name} ="
    return bool(re.match(rf"{head} {vendor.module}\.is_available\(\)[ \t]*(?:#.*)?$", source, re.MULTILINE))


def twin_of(decorator: str, importer: Path) -> str:
    """The decorator of the same module that asks for as many devices, of any kind."""
    found = project.find_module(decorator, importer)
    offered = project.text_of(found[0]) if found else _OFFERED_BY_LIBRARY.get(decorator.partition(".")[0], "")
    return twin_in(offered, decorator.rpartition(".")[2])


def twin_in(source: str, decorator: str) -> str:
    demand = _PLAIN_DEMAND.fullmatch(decorator)
    twins = _TWINS[demand["count"]] if demand else ()
    return next((twin for twin in twins if re.search(rf"\b{twin}\b", source)), "")


def only_asks_for_a_device(source: str, vendor: Vendor) -> bool:
    """Whether a decorator's source shows that it skips a test without a device, and does no more."""
    tested = _CONDITION.findall(_DOCSTRING.sub("", source))
    asks = f"{vendor.module}.is_available()"
    has_other_marks = ".mark." in source.replace(".mark.skip", "")
    return not has_other_marks and tested in ([asks], [f"{asks} or {vendor.module}.device_count() < 1"])


def _is_safe_anywhere(tree: Tree, capability: Node) -> bool:
    """Whether the code asks for the capability in a way that needs no check for CUDA around it."""
    decorator = tree.enclosing(capability, cst.Decorator)
    statement = tree.statement(capability)
    checks_for_cuda = "is_available" in project.definition_text(tree.qualified(capability), tree.path)
    holder = decorator or (statement.test if isinstance(statement, cst.If) else statement)
    if any(last_name(each) == "is_available" for each in walk(holder)):
        return decorator is not None and checks_for_cuda and _is_an_alternative(tree, capability)
    is_optional = isinstance(statement, cst.If) and way_out(statement.body) is not Basis.DEMAND
    return decorator is not None or (is_optional and checks_for_cuda)


def _is_an_alternative(tree: Tree, capability: Node) -> bool:
    """`no CUDA or not capable` skips other devices anyway, but `CUDA and not capable` lets them run."""
    operation = tree.enclosing(capability, cst.BooleanOperation)
    is_negated = isinstance(tree.parent(tree.call_of(capability) or capability), cst.UnaryOperation)
    return operation is not None and isinstance(operation.operator, cst.Or) == is_negated
