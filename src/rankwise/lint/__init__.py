"""Finds code that runs only on CUDA, and ports it to any accelerator. No torch."""

from rankwise.lint.results import FileResult, LintFinding, Mode
from rankwise.lint.runner import lint_paths

__all__ = ["FileResult", "LintFinding", "Mode", "lint_paths"]
