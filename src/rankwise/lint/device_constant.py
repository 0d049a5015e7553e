"""Gives the files of a project one name for the device type: the one that it has, or one new module."""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from rankwise.lint import project
from rankwise.lint.editing.fixes import SHARED_MODULE, SHARED_NAME
from rankwise.lint.options import Options, SharedConstant

_EXACT = re.compile(
    r"^(\w+)(?:: ?str)? = [(\s]*getattr\(\s*\w+\.accelerator\.current_accelerator\(\),\s*.type.,\s*.cuda.",
    re.M,
)
_OWN = re.compile(
    r"^(torch_device)\b[\w, ]*=(?!=)(?! *torch\.device)"
    r"|^(\w*device\w*)(?:: ?str)? = [(\s]*(?:getattr\(\s*)?\w+\.accelerator\.current_accelerator\([\w=]*\)"
    r"(?:\.type|,\s*.type.)",
    re.MULTILINE | re.IGNORECASE,
)
_LIBRARY_DEVICE = re.compile(
    r"^from (?:transformers|diffusers|accelerate)\.[\w.]*test[\w.]* import (?:\([^()]*|.*)\btorch_device\b",
    re.M,
)
_IMPORTED_MODULE = re.compile(r"^(?:from|import) +([\w.]+)", re.MULTILINE)
_NAMES_A_VENDOR = re.compile(r"cuda|nccl|xpu|xccl", re.IGNORECASE)


class _Definition(NamedTuple):
    name: str
    path: Path
    is_exact: bool
    """Whether it is the constant that fixes write. Any other may be "cpu", so it only places tensors."""


def with_constants(files: Mapping[Path, Options]) -> dict[Path, Options]:
    """Each file's options, with the names for the device that it can import."""
    resolved = {path: path.resolve() for path in files}
    to_port = [path for path in files if _NAMES_A_VENDOR.search(project.text_of(resolved[path]))]
    homes = {path: _homes(resolved[path], files[path]) for path in to_port}
    # A library gets a new module only if its own code is being ported, and not for its tests alone.
    owned = {_package_of(resolved[path], files[path]) or resolved[path].parent for path in to_port}
    users = Counter(next((home for home in homes[path] if home in owned), None) for path in to_port)
    definitions = {options: list(_definitions(options)) for options in set(files.values())}
    planned = dict(files)
    for path in to_port:
        options = _with_existing(resolved[path], files[path], definitions[files[path]])
        home = next((home for home in homes[path] if home in owned), None)
        if options.shared_constant is None and home and users[home] > 1:
            module = home / f"{SHARED_MODULE}.py"
            statement = _import_of(_Definition(SHARED_NAME, module, True), resolved[path], options)
            if statement and not module.exists():
                options = dataclasses.replace(
                    options, shared_constant=SharedConstant(SHARED_NAME, statement, module)
                )
        planned[path] = options
    return planned


def _definitions(options: Options) -> Iterator[_Definition]:
    """The constants that some file imports already, so that importing their modules is known to be safe."""
    for path, text in project.files_with(("current_accelerator", "torch_device"), options):
        exact, own = _EXACT.search(text), _OWN.search(text)
        for found, is_exact in ((exact, True), (own, False)):
            name = next(filter(None, found.groups())) if found else ""
            if name and (path.stem == SHARED_MODULE or project.may_be_imported(name, path, options)):
                yield _Definition(name, path, is_exact)
                break


def _with_existing(path: Path, options: Options, definitions: list[_Definition]) -> Options:
    text = project.text_of(path)
    if not options.device and not _EXACT.search(text):
        if own := _OWN.search(text):
            options = dataclasses.replace(options, device=own[1] or own[2])
        elif _LIBRARY_DEVICE.search(text):
            options = dataclasses.replace(options, device="torch_device")
    for definition in definitions:
        statement = _import_of(definition, path, options) if definition.path != path else ""
        if statement and definition.is_exact and options.shared_constant is None:
            options = dataclasses.replace(options, shared_constant=SharedConstant(definition.name, statement))
        elif statement and not definition.is_exact and not options.device:
            options = dataclasses.replace(options, device=definition.name, device_import=statement)
    return options


def _package_of(path: Path, options: Options) -> Path | None:
    """The outermost package that holds the file."""
    folders = [folder for folder in path.parents if folder.is_relative_to(options.root)]
    packages = [folder for folder in folders if (folder / "__init__.py").is_file()]
    return packages[-1] if packages else None


def _imported_files(path: Path) -> dict[Path, str]:
    """The project's modules that the file imports at its top, each with the name that it uses."""
    found = {}
    for name in _IMPORTED_MODULE.findall(project.text_of(path)):
        if (module := project.find_module(name, path)) and not module[1]:
            found[module[0]] = name
    return found


def _is_for_tests(path: Path, options: Options) -> bool:
    parts = path.relative_to(options.root).parts if path.is_relative_to(options.root) else (path.name,)
    return any(re.search(r"(?:^|_)(?:conf)?test(?:s|ing)?(?:_|\.|$)", part) for part in parts)


def _homes(path: Path, options: Options) -> list[Path]:
    """The folders from which the file could import a new module, the most widely shared first."""
    own = _package_of(path, options)
    if own and not _is_for_tests(own, options):
        return [own]
    packages = {_package_of(module, options) for module in _imported_files(path)}
    libraries = sorted(package for package in packages if package and not _is_for_tests(package, options))
    return [*libraries, own or path.parent]


def _import_of(definition: _Definition, path: Path, options: Options) -> str:
    """The statement that brings the constant into the file, or "" unless it is sure to work."""
    imported = _imported_files(path)
    if definition.path in imported:
        return f"from {imported[definition.path]} import {definition.name}"
    if _is_for_tests(definition.path, options) and not _is_for_tests(path, options):
        return ""
    package = _package_of(definition.path, options)
    if package is None:
        is_beside = definition.path.parent == path.parent and _sees_its_folder(path, options)
        is_cycle = path in _imported_files(definition.path)
        return f"from {definition.path.stem} import {definition.name}" if is_beside and not is_cycle else ""
    is_inside = path.is_relative_to(package)
    if is_inside and _imported_files(definition.path):
        return ""  # It could close a cycle of imports.
    parts = [
        part for part in definition.path.relative_to(package).with_suffix("").parts if part != "__init__"
    ]
    spellings = [name for module, name in imported.items() if module.is_relative_to(package)]
    if any(name.partition(".")[0] == package.name for name in spellings):
        return f"from {'.'.join([package.name, *parts])} import {definition.name}"
    if is_inside and _is_loaded_in_package(path, package, spellings, options):
        dots = "." * len(path.relative_to(package).parts)
        return f"from {dots}{'.'.join(parts)} import {definition.name}"
    return ""


def _is_loaded_in_package(path: Path, package: Path, spellings: list[str], options: Options) -> bool:
    """Whether a relative import works. `spellings` are the file's imports from the package."""
    if any(name.startswith(".") for name in spellings):
        return True
    folders = [folder for folder in path.parents if folder.is_relative_to(package)]
    if not all((folder / "__init__.py").is_file() for folder in folders):
        return False
    # Files that import each other by their bare names are run from their own folder.
    bare_import = re.compile(rf"^(?:from|import) {re.escape(path.stem)}\b", re.MULTILINE)
    is_imported_bare = any(map(bare_import.search, project.importer_texts(path, options)))
    return not (spellings or is_imported_bare or "__main__" in project.text_of(path))


def _sees_its_folder(path: Path, options: Options) -> bool:
    """A script does, and so does a test unless pytest's `importlib` mode leaves `sys.path` alone."""
    if path.name.startswith("test") or path.name == "conftest.py":
        for name in ("pyproject.toml", "pytest.ini", "setup.cfg", "tox.ini"):
            if re.search(r"import.mode\W+importlib", project.text_of(options.root / name)):
                return False
    # Another file may import this one as `folder.name`, and then the folder is not on the path.
    dotted_import = rf"\b{re.escape(path.parent.name)}(?:\.| import .*\b){re.escape(path.stem)}\b"
    is_module = any(re.search(dotted_import, text) for text in project.importer_texts(path, options))
    return not is_module and not re.search(r"^from \.", project.text_of(path), re.MULTILINE)
