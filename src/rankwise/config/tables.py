"""Reads TOML into typed structs, with one clear line for each mistake."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import tomlkit

from rankwise.support.errors import UsageError
from rankwise.support.suggest import unknown_name

MAX_TOML_BYTES = 16 * 2**20

Table = TypeVar("Table", bound=msgspec.Struct)


def parse_toml(text: str, path: Path) -> tomlkit.TOMLDocument:
    try:
        return tomlkit.parse(text)
    except tomlkit.exceptions.TOMLKitError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from error
    except RecursionError as error:
        raise UsageError(f"{path} is nested too deeply") from error


def convert_table(table: object, kind: type[Table], where: str) -> Table:
    """Keys may be written in any case, with hyphens or underscores. `where` starts each error."""
    if not isinstance(table, Mapping):
        raise UsageError(f"{where} must be a table")
    spellings = {field.name.replace("_", "-"): field.encode_name for field in msgspec.structs.fields(kind)}
    fields: dict[str, Any] = {}
    try:
        for key, value in table.items():
            spelling = key.strip().lower().replace("_", "-")
            if spelling not in spellings:
                raise unknown_name("key", key, spellings)
            if spellings[spelling] in fields:
                raise UsageError(f"{spelling!r} is set twice")
            fields[spellings[spelling]] = value
        return msgspec.convert(fields, kind)
    except (msgspec.ValidationError, UsageError) as error:
        raise UsageError(f"{where}: {str(error).replace('`$.', '`')}") from error
