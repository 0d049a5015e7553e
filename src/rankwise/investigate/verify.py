"""Runs the same tests before and after a change, in copies of the repository."""

import filecmp
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from rankwise.investigate.hiding import Edit
from rankwise.investigate.pytest_runs import Pytest
from rankwise.investigate.trees import Repository, copy_files
from rankwise.records.checked import Checked
from rankwise.records.run import Outcome
from rankwise.support.errors import UsageError
from rankwise.triage.comparison import Row, compare
from rankwise.triage.names import Pattern, file_of

_TEST_FOLDERS = frozenset({"test", "tests"})


def verify(
    base: str, tests: Sequence[str], *, options: Sequence[str], repeat: int, tell: Callable[[str], None]
) -> tuple[list[Row], Checked]:
    """Also what was checked in the working tree."""
    here = Path.cwd().resolve()
    repository = Repository(here)
    commit = repository.commit_of(base)
    selection = [_relative(test, here, repository.top) for test in tests]

    checked: dict[Path, Checked] = {}

    def run_in(copy: Path, what: str) -> list[Outcome]:
        tell(f"running {what}")
        folder = copy / here.relative_to(repository.top)
        folder.mkdir(parents=True, exist_ok=True)
        variables = {"PYTHONPATH": repository.import_path_for(copy), "PYTHONDONTWRITEBYTECODE": "1"}
        pytest = Pytest(folder, options, variables)
        outcomes = [outcome for _ in range(repeat) for outcome in pytest.run(selection)]
        checked[copy] = sum(pytest.checked, Checked())
        return outcomes

    with tempfile.TemporaryDirectory(prefix="rankwise-verify-") as scratch:
        old, new, mixed = (Path(scratch).resolve() / name for name in ("before", "after", "mixed"))
        repository.copy_commit(commit, old)
        repository.copy_commit(commit, mixed)
        repository.copy_working_tree(new)
        _check_that_paths_exist(selection, [copy / here.relative_to(repository.top) for copy in (old, new)])
        files = dict.fromkeys([*repository.files(), *repository.files_of(commit)])
        edited = [name for name in files if _differs(new / name, old / name)]
        before = run_in(old, f"the tests at {commit[:10]}")
        after = run_in(new, "the tests of the working tree")
        test_files = _test_files(edited, after)
        changed = [name for name in test_files if (repository.top / name).is_file()]
        copy_files(changed, repository.top, mixed)
        on_old_code = run_in(mixed, "the changed tests on the old code") if changed else []
        _check_that_tests_ran(selection, [*before, *after])
        edit = Edit(old, new, here.relative_to(repository.top), edited, test_files)
        return compare(before, on_old_code, after, edit.how_it_hides), checked[new]


def _relative(test: str, here: Path, top: Path) -> str:
    path, separator, rest = test.partition("::")
    whole = (here / path).resolve()
    if not whole.is_relative_to(top):
        raise UsageError(f"{path} is outside the repository {top}")
    return f"./{os.path.relpath(whole, here)}{separator}{rest}"


def _test_files(names: Sequence[str], after: Sequence[Outcome]) -> list[str]:
    collected = tuple({f"/{file_of(outcome.test)}" for outcome in after})
    found = []
    for name in names:
        path = Path(name)
        is_of_tests = path.name == "conftest.py" or not _TEST_FOLDERS.isdisjoint(path.parts[:-1])
        if is_of_tests or f"/{name}".endswith(collected):
            found.append(name)
    return found


def _differs(new: Path, old: Path) -> bool:
    if new.is_file() and old.is_file():
        return not filecmp.cmp(new, old, shallow=False)
    return new.is_file() or old.is_file()


def _check_that_paths_exist(selection: Sequence[str], folders: Sequence[Path]) -> None:
    for test in selection:
        path = test.partition("::")[0]
        if not any(Path(os.path.normpath(folder / path)).exists() for folder in folders):
            raise UsageError(f"pytest finds no test {test.removeprefix('./')}, before or after")


def _check_that_tests_ran(selection: Sequence[str], outcomes: Sequence[Outcome]) -> None:
    """A mistyped name must not be left out in silence."""
    if not outcomes:
        raise UsageError(
            f"pytest finds no tests{' in ' * bool(selection)}{', '.join(selection)}, before or after"
        )
    for test in selection:
        path, _, rest = test.partition("::")
        name = Path(path).name
        pattern = Pattern(f"{name}::{rest}" if rest else name)
        if name.endswith(".py") and not any(
            pattern.matches(outcome.test) or ("::" not in outcome.test and outcome.test.endswith(name))
            for outcome in outcomes
        ):
            raise UsageError(f"pytest finds no test {test.removeprefix('./')}, before or after")
