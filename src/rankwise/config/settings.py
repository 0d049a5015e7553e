"""The project's defaults, from the nearest pyproject.toml that has `[tool.rankwise]`."""

from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from rankwise.config.tables import MAX_TOML_BYTES, convert_table, parse_toml
from rankwise.records.ignoring import own_package_name
from rankwise.support.files import read_text
from rankwise.support.units import parse_size

MAX_WORLD_SIZE = 256
DEFAULT_TIMEOUT = 300.0


class Settings(msgspec.Struct, frozen=True, kw_only=True, rename="kebab"):
    device: str | list[str] | None = None
    """None when no device is named, which means `auto`."""
    timeout: Annotated[float, msgspec.Meta(ge=0)] | None = None
    """Seconds for each test; 0 is no limit. If it is not set, a harness's limit or the default holds."""
    strict: bool = False
    """Warnings fail too."""
    reuse: bool = False
    sanitize: bool = True
    ignore: tuple[str, ...] = ()
    """Finding codes that are switched off at run time, everywhere or as in `stream-race:lightning`."""
    packages: tuple[str, ...] = ()
    """Installed packages that count as the user's own code."""
    warm_start: bool = True
    virtual_devices: Annotated[int, msgspec.Meta(ge=1, le=MAX_WORLD_SIZE)] = 2
    virtual_memory: str | int = "16GiB"
    virtual_fusion: bool = True
    """If not, `torch.compile` writes no C++ kernels for the virtual device."""
    virtual_xpu_float64: bool = True
    """Without it, `virtual-xpu` is a card that cannot compute in float64."""
    vendors: tuple[str, ...] = ()
    """Files that each describe one more virtual device. `load_project` makes the paths absolute."""
    known_failures: str = "known-failures.toml"
    lint: dict[str, Any] = {}
    """`[tool.rankwise.lint]`, which the linter checks itself."""

    def __post_init__(self) -> None:
        parse_size(self.virtual_memory)
        for package in self.packages:
            own_package_name(package)


class Project(NamedTuple):
    root: Path
    """The folder that relative paths in the settings start from."""
    settings: Settings


def load_project(start: Path) -> Project:
    """Look in `start` and above it, as far as the top of the repository."""
    start = start.absolute()
    nearest = None
    for folder in (start, *start.parents):
        path = folder / "pyproject.toml"
        if path.is_file():
            nearest = nearest or folder
            if (table := _our_table(path)) is not None:
                settings = convert_table(table, Settings, f"{path}: [tool.rankwise]")
                vendors = tuple(str(folder / name) for name in settings.vendors)
                return Project(folder, msgspec.structs.replace(settings, vendors=vendors))
        if (folder / ".git").exists():
            return Project(nearest or folder, Settings())
    return Project(nearest or start, Settings())


def _our_table(path: Path) -> object | None:
    text = read_text(path, max_bytes=MAX_TOML_BYTES)
    if "rankwise" not in text.lower():
        return None
    tools = parse_toml(text, path).unwrap().get("tool")
    if not isinstance(tools, dict):
        return None
    return next((table for name, table in tools.items() if name.lower() == "rankwise"), None)
