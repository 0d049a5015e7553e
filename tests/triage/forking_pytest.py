"""Runs pytest once for each line of its input, in a fork, which costs a fifth of a new interpreter."""

import json
import os
import sys
import traceback

import pytest

import rankwise.plugin.parent.excuses  # noqa: F401  Once, for all the forks.


def run(folder, name, options):
    os.chdir(folder)
    log = os.open(f"{name}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ["RUN"] = name
    files = [f"--rankwise-record={name}.jsonl", f"--junitxml={name}.xml"]
    try:
        return int(pytest.main(["-p", "no:cacheprovider", "-Wignore", *files, *options]))
    except Exception:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
        sys.stderr.flush()


if __name__ == "__main__":
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            os._exit(run(*json.loads(line)))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
