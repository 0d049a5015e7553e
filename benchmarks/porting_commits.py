"""Compares `rankwise lint --fix` with the ports that people made.

    python benchmarks/porting_commits.py CLONE:COMMIT... [--show] [--keep FOLDER]

Each commit's Python files are linted as they were before it, with no settings. A device edit is a line that
uses CUDA or NCCL or guards on them, and that the commit changed or removed. Lines that it only moved or
wrapped, comments, docstrings, imports, messages, and names that only mention CUDA are not counted.
"""

import argparse
import ast
import difflib
import io
import re
import subprocess
import tarfile
import tempfile
import tokenize
from collections import Counter
from pathlib import Path

from rankwise.lint import Mode, lint_paths

USES_CUDA = re.compile(
    r"""\.cuda\b|["']cuda["':]|nccl|is_cuda\b|cuda_(?:is_)?available|visible_devices|(?:test|has)_cuda\b"""
    r"|(?:require|skip)\w*_(?:gpu|cuda)|is_sm_",
    re.IGNORECASE,
)


def git(clone, *arguments):
    return subprocess.check_output(["git", "-C", clone, *arguments])


def unpack_parent(clone, commit, folder):
    names = git(clone, "ls-tree", "-r", "--name-only", f"{commit}^").decode().splitlines()
    wanted = [name for name in names if name.endswith((".py", "pyproject.toml", "setup.cfg"))]
    with tarfile.open(fileobj=io.BytesIO(git(clone, "archive", f"{commit}^", *wanted))) as archive:
        archive.extractall(folder, filter="data")
    (folder / ".git").mkdir(exist_ok=True)


def code_lines(text):
    """Each line without its comment and spaces. Those that are not counted are empty."""
    lines = text.splitlines()
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if token.type == tokenize.COMMENT:
            lines[token.start[0] - 1] = lines[token.start[0] - 1][: token.start[1]]
    for node in ast.walk(ast.parse(text)):
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if is_docstring or isinstance(node, ast.Import | ast.ImportFrom):
            lines[node.lineno - 1 : node.end_lineno] = [""] * (node.end_lineno - node.lineno + 1)
    return ["".join(re.sub(r"\bdef \w+", "def", line).split()) for line in lines]


def changed_lines(before, after):
    """The numbers of the lines that name CUDA and are gone from their place in `after`."""
    old, new = code_lines(before), code_lines(after)
    stripped = ([line.strip() for line in text.splitlines()] for text in (before, after))
    for kind, start, end, new_start, new_end in difflib.SequenceMatcher(None, *stripped, False).get_opcodes():
        replacement = "".join(new[new_start:new_end])
        for index in range(start, end) if kind != "equal" else ():
            if USES_CUDA.search(old[index]) and old[index].rstrip(",:") not in replacement:
                yield index + 1


def flagged_lines(text, findings):
    """A finding covers its own simple statement, decorator or condition."""
    spans = []
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.stmt) and not hasattr(node, "body"):
            spans.append(node)
        spans += getattr(node, "decorator_list", [])
        if isinstance(node, ast.If):
            spans.append(node.test)
    lines = {finding.locations[0].line for finding in findings}
    for span in spans:
        covered = range(span.lineno, span.end_lineno + 1)
        if lines.intersection(covered):
            lines.update(covered)
    return lines


def score(clone, commit, folder, show):
    unpack_parent(clone, commit, folder)
    names = git(clone, "diff", "--name-only", "--diff-filter=M", f"{commit}^", commit, "--", "*.py")
    originals = {folder / name: (folder / name).read_text() for name in names.decode().splitlines()}
    found = {Path(result.path): result.findings for result in lint_paths(list(originals))}
    lint_paths(list(originals), Mode.FIX)
    counts = Counter()
    for path, before in originals.items():
        name = path.relative_to(folder)
        by_lint = set(changed_lines(before, path.read_text()))
        flagged = flagged_lines(before, found[path])
        for line in changed_lines(before, git(clone, "show", f"{commit}:{name}").decode()):
            verdict = "made" if line in by_lint else "flagged" if line in flagged else "missed"
            counts[verdict] += 1
            if show and verdict != "made":
                hints = [each.hint for each in found[path] if each.locations[0].line == line]
                print(verdict, f"{name}:{line}", before.splitlines()[line - 1].strip(), *hints[:1], sep="  ")
    return counts


def report(label, counts):
    shares = (
        f"{counts[key]} {key} ({counts[key] / counts.total():.1%})" for key in ("made", "flagged", "missed")
    )
    print(f"{label}: {counts.total()} edits, {', '.join(shares)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("commits", nargs="+", metavar="CLONE:COMMIT")
    parser.add_argument("--show", action="store_true", help="list the edits that were not made")
    parser.add_argument("--keep", type=Path, help="leave the fixed trees in this folder, to be read")
    options = parser.parse_args()
    total = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for given in options.commits:
            clone, _, commit = given.rpartition(":")
            counts = score(clone, commit, (options.keep or Path(scratch)).resolve() / commit, options.show)
            report(commit, counts)
            total += counts
    report("all", total)


if __name__ == "__main__":
    main()
