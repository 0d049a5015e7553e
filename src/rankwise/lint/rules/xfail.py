"""An expected failure that names no issue."""

import re
from collections.abc import Iterator

import libcst as cst

from rankwise.lint.flags import Context, Flag
from rankwise.lint.syntax.tree import Node, Tree, walk

_MARKS = ("pytest.mark.xfail", "pytest.xfail", "unittest.expectedFailure", "unittest.case.expectedFailure")
_ISSUE = re.compile(
    r"https?://\S|\w\.\w+/\S*\d|#\d+|\b(?!UTF|SHA|ISO|FP|INT|CUDA|GPT|SM)[A-Z][A-Z0-9]+-\d+\b"
    r"|(?i:\b(?:gh|issues?|bug|ticket|pr)[-/: ]*\d+)"
)


def check(context: Context) -> Iterator[Flag]:
    tree = context.tree
    marks = [(node, name) for node, name in tree.imported if name in _MARKS]
    comments = {line: text for text, line in tree.comments} if marks else {}
    for node, name in marks:
        mark = tree.call_of(node) or node
        if not any(map(_ISSUE.search, [*_texts(tree, mark), *_comments_at(tree, mark, comments)])):
            message = f"`{name.rpartition('.')[2]}` names no issue, so nothing says when it can go"
            hint = "Link the issue in the reason or in a comment, or use known_failure(issue=...)."
            yield Flag("untracked-xfail", node, message, hint)


def _texts(tree: Tree, mark: Node) -> Iterator[str]:
    """The mark's own code, and the values of the variables in it."""
    yield tree.code(mark)
    for node in walk(mark):
        if isinstance(node, cst.Name | cst.Attribute):
            yield from (tree.code(value) for value in tree.values(node) if value)


def _comments_at(tree: Tree, mark: Node, comments: dict[int, str]) -> Iterator[str]:
    """Beside the mark, among the decorators that it stands with, and right above them."""
    first, last = tree.position(mark).start.line, tree.position(mark).end.line
    if isinstance(decorator := tree.parent(mark), cst.Decorator):
        decorated = tree.parent(decorator)
        first = tree.position(getattr(decorated, "decorators", [decorator])[0]).start.line
        last = tree.position(decorated).start.line
    while first - 1 in comments and tree.line(first - 1).lstrip().startswith("#"):
        first -= 1
    return (comments[line] for line in range(first, last + 1) if line in comments)
