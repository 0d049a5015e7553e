"""`# rankwise: ignore[code]` for a line, `# rankwise: ignore-file[code]` for a file, and `# noqa`."""

import re

import libcst as cst

from rankwise.lint.options import RULES
from rankwise.lint.syntax.tree import Node, Tree

_OURS = re.compile(r"#\s*rankwise\s*:\s*ignore(?P<file>[-_]file)?(?![\w-])\s*(?:\[(?P<codes>[^\]]*))?", re.I)
_NOQA = re.compile(r"#\s*noqa\b\s*(?::(?P<codes>[^#]*))?", re.IGNORECASE)


class Suppressions:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._file: set[str] = set()
        self._lines: dict[int, set[str]] = {}
        if not (_OURS.search(tree.text) or _NOQA.search(tree.text)):
            return
        for comment, line in tree.comments:
            for match in (*_OURS.finditer(comment), *_NOQA.finditer(comment)):
                listed = match["codes"]
                codes = RULES if listed is None else re.findall(r"[\w-]+", listed.lower().replace("_", "-"))
                scope = self._file if match.groupdict().get("file") else self._lines.setdefault(line, set())
                scope.update(codes)

    def covers(self, code: str, node: Node) -> bool:
        """The comment stands on the finding's line, or at the end of its statement."""
        if code in self._file:
            return True
        if not self._lines:
            return False
        lines = [self._tree.position(node).start.line]
        holders = (cst.Decorator, cst.BaseSmallStatement)
        if holder := next((each for each in self._tree.ancestors(node) if isinstance(each, holders)), None):
            lines.append(self._tree.position(holder).end.line)
        return any(code in self._lines.get(line, ()) for line in lines)
