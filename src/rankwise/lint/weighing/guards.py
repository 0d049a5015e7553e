"""Decides which checks for a vendor must stay, because the code that they protect cannot run elsewhere."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

import libcst as cst

from rankwise.devices import cuda_api
from rankwise.lint import project
from rankwise.lint.flags import Context
from rankwise.lint.guard_names import Helper, helper_at, helper_named, only_asks_for_a_device, twin_in
from rankwise.lint.syntax.conditions import Basis, Condition, small_statements
from rankwise.lint.syntax.tree import Node, Tree, dotted, last_name, walk
from rankwise.lint.syntax.usage import compared_with
from rankwise.lint.syntax.vendors import CUDA

_CUDA_PACKAGES = frozenset(
    {"apex", "cuda", "cudf", "cuml", "cupy", "cupyx", "deep_ep", "deep_gemm", "flashinfer", "nvidia"}
    | {"pycuda", "transformer_engine", "xformers"}
)
_CUDA_TECHNOLOGY = re.compile(
    r"triton|cutlass|cublas|cudnn|cusparse|cute_?dsl|cuda_?graph|flash_?attn|nvml|nvshmem|tensorrt"
    r"|cpp_extension|(?<![a-z])sm_?(?:at_least|\d\d)|(?<![a-z])mi\d\d\d|processgroupnccl",
    re.IGNORECASE,
)
_CUDA_WORD = re.compile(r"(?<![a-z])cuda(?![a-z])", re.IGNORECASE)
_TEST_HELPER = re.compile(r"skip|require|only|^test_|^has_|^is_", re.IGNORECASE)
_BUILDS_KERNELS = re.compile(r"^[ \t]*@triton\.(?:jit|autotune)|cpp_extension|cupy\.Raw", re.MULTILINE)
_PORTABLE_OPERATORS = frozenset(
    {"aten", "prims", "c10d", "_c10d_functional", "higher_order", "quantized_decomposed"}
)
_XPU_TECHNOLOGY = re.compile(
    r"(?<![a-z])xpu|XPU|Xpu|ipex|intel_extension|oneccl|onednn|sycl|triton|[xX][cC][cC][lL]"
)
_SET_UP = frozenset({"__init__", "setUp", "setUpClass", "setup_method", "setup_class"})


def dependencies(context: Context) -> Iterator[Node]:
    """The places that need the vendor's own kernels or libraries. `torch.cuda` is left to the rules."""
    tree = context.tree
    found = _cuda_dependencies(tree) if context.vendor is CUDA else _xpu_dependencies(tree)
    yield from (node for node in found if not helper_at(tree, node, context.vendor))
    yield from _exported_helpers(context)


def _exported_helpers(context: Context) -> Iterator[Node]:
    """Other files count on `require_cuda` to mean what it says. Their uses of it are ported one by one."""
    tree = context.tree
    names: list[Node] = [function.name for function in tree.all(cst.FunctionDef)]
    names += [target for target, _ in tree.assignments]
    for node in names:
        name = dotted(node)
        if helper_named(name, context.vendor) not in (Helper.CHECK, Helper.DECORATOR):
            continue
        is_plain = only_asks_for_a_device(project.definition_in(tree.text, name), context.vendor)
        stays = is_plain or context.vendor.device in name.lower() or twin_in(tree.text, name)
        if stays and project.may_be_imported(name, tree.path, context.options):
            yield node


def _xpu_dependencies(tree: Tree) -> Iterator[Node]:
    for node, name in tree.imported:
        is_torchs = (
            name.startswith("torch.") and "ProcessGroup" not in name and not name.startswith("torch.ops.")
        )
        if not is_torchs and (
            _XPU_TECHNOLOGY.search(name) or (tree.call_of(node) and _builds_kernels(name, tree))
        ):
            yield node


def _cuda_dependencies(tree: Tree) -> Iterator[Node]:
    for node, name in tree.imported:
        if _runs_anywhere(tree, node, name):
            continue
        if _is_cuda_library(name) or (tree.call_of(node) and _builds_kernels(name, tree)):
            yield node
    for alias in tree.all(cst.ImportAlias):
        statement = tree.parent(alias)
        name = f"{dotted(getattr(statement, 'module', None))}.{alias.evaluated_name}".lstrip(".")
        if tree.enclosing(alias, cst.IndentedBlock) and _is_cuda_library(name):
            yield alias
    for attribute in tree.all(cst.Attribute):
        if attribute.attr.value == "cuda_stream":
            yield attribute
    for call in tree.all(cst.Call):
        is_launch = isinstance(call.func, cst.Subscript) and "kernel" in last_name(call.func.value).lower()
        if is_launch or (not tree.qualified(call.func) and _CUDA_TECHNOLOGY.search(last_name(call.func))):
            yield call.func
    for function in tree.all(cst.FunctionDef):
        if _CUDA_TECHNOLOGY.search(function.name.value):
            yield function.name


def _runs_anywhere(tree: Tree, node: Node, name: str) -> bool:
    """Whether something that has CUDA or one of its libraries in its name needs neither, as it is used."""
    if name == "torch.version.hip":  # A special case for ROCm, which every other device passes by.
        return getattr(tree.parent(node), "test", None) is node
    if name.startswith("torch.ops."):
        return compared_with(tree, node) is not None  # Looked for in a graph, and not called.
    if name.startswith("torch.") and name.lower().endswith(".has_triton"):
        # Inductor writes Triton for other accelerators too.
        function = tree.enclosing(node, cst.FunctionDef)
        return function is not None and any(
            tree.qualified(each) == "torch.compile" for each in walk(function)
        )
    if not _CUDA_WORD.search(name.rpartition(".")[2]) or _CUDA_TECHNOLOGY.search(name):
        return False
    source = project.definition_text(name, tree.path)
    used = set(re.findall(r"\btorch\.cuda\.(\w+)", source))
    asks_first = "is_available()" in source and not _CUDA_TECHNOLOGY.search(source)
    return asks_first and used <= cuda_api.DEVICE_MODULE


def _is_cuda_library(name: str) -> bool:
    parts = name.split(".")
    if parts[0] == "torch":
        if parts[1:2] == ["ops"] and len(parts) > 2:
            return parts[2] not in _PORTABLE_OPERATORS
        is_flag = parts[1:2] == ["backends"] or "config" in parts
        return name in ("torch.version.cuda", "torch.version.hip") or (
            not is_flag and bool(_CUDA_TECHNOLOGY.search(name))
        )
    if parts[0] in _CUDA_PACKAGES or _CUDA_TECHNOLOGY.search(name):
        return True
    return bool(_CUDA_WORD.search(name)) and not _TEST_HELPER.search(parts[-1])


def _builds_kernels(name: str, tree: Tree) -> bool:
    found = None if name.startswith("torch.") else project.find_module(name, tree.path)
    return found is not None and _has_kernels(project.text_of(found[0]))


@functools.lru_cache(maxsize=256)
def _has_kernels(text: str) -> bool:
    return bool(_BUILDS_KERNELS.search(text))


class Pins:
    """Walks outward from code that needs CUDA, through its callers, to the checks that protect it."""

    def __init__(self, context: Context, guards: Collection[Node]) -> None:
        self._tree = context.tree
        self._conditions = context.conditions
        self._guards = guards
        self._seen: set[Node] = set()
        self._searched: set[Node] = set()
        self.causes: dict[Node, Node] = {}
        """Each check that must stay, with the code that needs it."""

    def add(self, needs: Iterable[Node]) -> None:
        for cause in needs if self._guards else ():
            pending = [cause]
            while pending:
                if (node := pending.pop()) not in self._seen:
                    self._seen.add(node)
                    pending.extend(self._protect(node, cause))

    def add_settings(self, settings: Iterable[Node], useful: Collection[Node]) -> None:
        """A setting such as `cudnn.benchmark` is harmless anywhere. It keeps only a check made for it."""
        for node in settings:
            branch = self._tree.enclosing(node, cst.If)
            for guard in walk(branch.test) if branch else ():
                if guard in self._guards and guard not in useful:
                    self.causes.setdefault(guard, node)

    def _protect(self, node: Node, cause: Node) -> Iterator[Node]:
        """Pins the checks around the node, and yields the places that inherit its need."""
        for condition in self._conditions.at(node):
            if self._pin(condition, cause) and condition.origin is Basis.BRANCH:
                return
        function = self._tree.enclosing(node, cst.FunctionDef)
        if function is not None:
            yield from self._protect_function(function, cause)
            return
        statement = self._tree.statement(node)
        if isinstance(statement, cst.Import | cst.ImportFrom):
            return
        self._pin_within(statement.test if isinstance(statement, cst.If) else statement, cause)
        for target in statement.targets if isinstance(statement, cst.Assign) else ():
            if isinstance(target.target, cst.Name):
                yield from self._tree.references(target.target)

    def _protect_function(self, function: cst.FunctionDef, cause: Node) -> Iterator[Node]:
        if function in self._seen:
            return
        self._seen.add(function)
        self._pin_within(function, cause)
        for condition in (*self._conditions.skips(function), *self._conditions.at(function)):
            self._pin(condition, cause)
        owner = self._tree.parent(self._tree.parent(function))
        if not isinstance(owner, cst.ClassDef):
            yield from self._tree.references(function.name)
            return
        for member in small_statements(owner.body):
            if isinstance(member, cst.FunctionDef) and member.name.value in _SET_UP:
                self._pin_within(member, cause)
        yield from self._method_calls[function.name.value]
        if not function.name.value.startswith("test"):
            yield from self._tree.references(owner.name)

    @functools.cached_property
    def _method_calls(self) -> dict[str, list[Node]]:
        calls: dict[str, list[Node]] = defaultdict(list)
        for attribute in self._tree.all(cst.Attribute):
            if dotted(attribute.value) in ("self", "cls"):
                calls[attribute.attr.value].append(attribute)
        return calls

    def _pin(self, condition: Condition, cause: Node) -> bool:
        guards = self._conditions.vendor_guards(condition)
        for guard in guards:
            self.causes.setdefault(guard, cause)
        return bool(guards)

    def _pin_within(self, root: Node, cause: Node) -> None:
        """Also follows variables and decorators, since one of them may choose the device or skip the test."""
        pending = [root]
        while pending:
            if (top := pending.pop()) in self._searched:
                continue
            self._searched.add(top)
            for node in walk(top):
                if node in self._guards:
                    self.causes.setdefault(node, cause)
                elif isinstance(node, cst.Attribute) or (
                    isinstance(node, cst.Name) and self._tree.is_read(node)
                ):
                    pending.extend(self._sources(node, cause))

    def _sources(self, node: cst.Name | cst.Attribute, cause: Node) -> Iterator[Node]:
        for value in filter(None, self._tree.values(node)):
            if value not in self._searched:
                for condition in self._conditions.at(value):
                    self._pin(condition, cause)
                yield value
        if isinstance(node, cst.Name):
            is_decorator = self._tree.enclosing(node, cst.Decorator) is not None
            for found in self._tree.definitions(node):
                if isinstance(found, cst.FunctionDef) and (is_decorator or "device" in node.value.lower()):
                    yield found
