"""The JSON document that every command can write."""

import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path

import msgspec

from rankwise.records.finding import Finding
from rankwise.records.record_file import encode
from rankwise.support.files import write_atomically

FORMAT = 1
STANDARD_OUTPUT = "-"

_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")


def write_json(target: str, findings: Iterable[Finding], **fields: object) -> None:
    document = msgspec.json.format(encode({"format": FORMAT, "findings": list(findings), **fields})) + b"\n"
    if target == STANDARD_OUTPUT:
        # With JSON's own escapes, it can be printed in any locale.
        sys.stdout.write(_NOT_ASCII.sub(lambda match: json.dumps(match.group())[1:-1], document.decode()))
        sys.stdout.flush()
    else:
        write_atomically(Path(target), document)
