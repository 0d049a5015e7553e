"""Where Rankwise keeps what it need not work out twice."""

import os
from pathlib import Path

import platformdirs

CACHE_VARIABLE = "RANKWISE_CACHE_DIR"


def cache_root() -> Path:
    if named := os.environ.get(CACHE_VARIABLE):
        return Path(named).expanduser().absolute()
    return platformdirs.user_cache_path("rankwise")
