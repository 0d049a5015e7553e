"""A temporary folder that goes even if its owner is killed, for a process with no template or guardian."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

# The shell itself ends at once, so that the owner has no child that its own code could meet.
_REMOVE_WHEN_INPUT_ENDS = 'exec 3<&0; (read -r _ <&3; rm -rf -- "$1") &'


class ScratchFolder:
    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="rankwise-"))
        reader, writer = os.pipe()
        self._lifeline: int | None = writer
        subprocess.run(
            ["/bin/sh", "-c", _REMOVE_WHEN_INPUT_ENDS, "rankwise", self.path],
            stdin=reader,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            check=True,
        )
        os.close(reader)
        os.register_at_fork(after_in_child=self._let_go)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self._let_go()

    def _let_go(self) -> None:
        if self._lifeline is not None:
            os.close(self._lifeline)
            self._lifeline = None
