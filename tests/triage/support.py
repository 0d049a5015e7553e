"""Runs our commands in this process, and pytest in a new one."""

import contextlib
import io
import json
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path
from xml.sax.saxutils import escape, quoteattr

import pytest

from rankwise.cli import main
from tests.support import outside_environment

ONLY_OUR_PLUGIN = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "rankwise.plugin"}
if pytest.version_tuple < (9,):  # Subtests were a plugin then.
    ONLY_OUR_PLUGIN["PYTEST_PLUGINS"] += ",pytest_subtests"


@dataclass
class Said:
    status: int
    words: str
    document: dict

    def __getitem__(self, key):
        return self.document[key]

    @property
    def codes(self):
        return [finding["code"] for finding in self["findings"]]

    @property
    def statuses(self):
        return [group["status"] for group in self["groups"]]

    @property
    def group(self):
        (group,) = self["groups"]
        return group


def rankwise(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as exited,
    ):
        main([*map(str, arguments), "--json", "-"])
    return Said(exited.value.code, err.getvalue(), json.loads(out.getvalue() or "{}"))


def write(name, text):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
    return path


def triage_log(text, *options):
    return rankwise("triage", write("job.log", text), *options)


def junit(name, cases):
    """`cases` maps `module.Class.test` to its error, to None for a pass, or to "skip"."""
    body = ""
    for test, error in cases.items():
        owner, _, function = test.rpartition(".")
        inner = f"<failure message={quoteattr(error)}>{escape(error)}</failure>" if error else ""
        inner = "<skipped/>" if error == "skip" else inner
        body += f"<testcase classname={quoteattr(owner)} name={quoteattr(function)}>{inner}</testcase>"
    return write(name, f"<testsuites><testsuite>{body}</testsuite></testsuites>")


def python(*arguments, folder=None):
    """Both streams together, as in a CI log."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=folder,
        env={**outside_environment(), **ONLY_OUR_PLUGIN, "GLOO_SOCKET_IFNAME": "lo", "COLUMNS": "200"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=240,
        check=False,
    )


def git(*arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    return subprocess.run(["git", *identity, *arguments], check=True, capture_output=True, text=True).stdout


def commit_all():
    git("init", "--quiet")
    git("add", "--all")
    git("commit", "--quiet", "--message", "Before the change")
