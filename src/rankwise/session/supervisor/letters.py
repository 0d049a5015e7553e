"""The folder in which the ranks of a dry run leave each other the few values that they need.

virtual/native/distributed/absent_peers.cpp writes and reads it.
"""

import os
from collections import defaultdict
from pathlib import Path


class Letters:
    def __init__(self, folder: Path) -> None:
        self._letters, self._awaited = folder / "letters", folder / "awaited"
        self._letters.mkdir()
        self._awaited.mkdir()

    def awaited_senders(self) -> dict[int, set[int]]:
        """For each rank that waits for letters which have not been written."""
        senders: defaultdict[int, set[int]] = defaultdict(set)
        for notice in os.listdir(self._awaited):
            rank, sender, name = notice.split(".")
            if not (self._letters / name).exists():
                senders[int(rank)].add(int(sender))
        return senders
