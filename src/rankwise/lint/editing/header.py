"""What fixes add to the top of a file, and the imports that they leave unused."""

import re
from collections.abc import Collection, Iterator, Sequence

import libcst as cst

from rankwise.lint.editing.fixes import SHARED_NAME, Edit, Fix, Vocabulary, device_type_code
from rankwise.lint.options import Options
from rankwise.lint.syntax.conditions import small_statements
from rankwise.lint.syntax.tree import Node, Tree, bound_name, string


def header_edits(words: Vocabulary, fixes: Sequence[Fix]) -> Iterator[Edit]:
    """The imports and the constant, above the first statement that uses them."""
    needy = [fix for fix in fixes if fix.imports or fix.defines_constant]
    if not needy:
        return
    tree, newline = words.tree, words.tree.module.default_newline
    first_use = min(fix.place for fix in needy)
    above = [line for line in words.import_lines if words.order[line] < first_use]
    offset = _line_after(tree, above[-1]) if above else _top(tree)
    imports = {statement for fix in needy for statement in fix.imports}
    torch = words.name_for("torch", tree.module.body[first_use])
    defines_constant = any(fix.defines_constant for fix in needy)
    if defines_constant and not torch:
        imports.add("import torch")
    for statement in sorted(imports):
        at = offset
        if statement == "import torch" and words.torch_place < first_use:
            at = tree.line_starts[tree.position(tree.module.body[words.torch_place]).start.line - 1]
        yield Edit(at, at, f"{statement}{newline}")
    if defines_constant:
        value = device_type_code(torch or "torch", words.options)
        gap = "" if re.match(r"[ \t]*[\r\n]", tree.text[offset : offset + 200]) else newline
        yield Edit(offset, offset, f"{newline}{words.constant[0]} = {value}{newline}{gap}")


def shared_module(options: Options) -> bytes:
    """The source of the module that holds a project's one constant."""
    docstring = '"""The type of the accelerator that torch is built for, or "cuda" if there is none."""'
    return f"{docstring}\n\nimport torch\n\n{SHARED_NAME} = {device_type_code('torch', options)}\n".encode()


def _line_after(tree: Tree, statement: Node) -> int:
    return tree.line_starts[tree.position(statement).end.line]


def _top(tree: Tree) -> int:
    """Below the shebang, the encoding, the licence and the docstring."""
    first = tree.module.body[0]
    docstring = small_statements(first)[0]
    if isinstance(docstring, cst.Expr) and string(docstring.value) is not None:
        return _line_after(tree, first)
    return tree.line_starts[len(tree.module.header)]


def unused_imports(tree: Tree) -> set[str]:
    """The imported names that stand nowhere else in the code, not even as a string."""
    used = {name.value for name in tree.all(cst.Name) if tree.is_read(name)}
    used |= {word for text in tree.all(cst.SimpleString) for word in _words_of_code(text)}
    return {bound_name(alias) for alias in tree.all(cst.ImportAlias)} - used


def _words_of_code(text: cst.SimpleString) -> list[str]:
    """The names in what may be an annotation or an entry of `__all__`."""
    return re.findall(r"(?<![\w.])\w+", text.value) if len(text.quote) == 1 else []


def import_removals(tree: Tree, names: Collection[str]) -> Iterator[Edit]:
    """An import is left in place if a comment would go with it."""
    statements: list[cst.Import | cst.ImportFrom] = [*tree.all(cst.Import), *tree.all(cst.ImportFrom)]
    for statement in statements:
        if isinstance(statement.names, cst.ImportStar):
            continue
        aliases = statement.names
        kept = [index for index, alias in enumerate(aliases) if bound_name(alias) not in names]
        spans = _alias_spans(tree, aliases, kept) if kept else _whole_line(tree, statement)
        for start, end in spans:
            rest_of_line = re.match(r"[^\r\n]*", tree.text[end : end + 500]) if kept else None
            if "#" not in tree.text[start:end] + (rest_of_line.group() if rest_of_line else ""):
                yield Edit(start, end, "")


def _alias_spans(
    tree: Tree, aliases: Sequence[cst.ImportAlias], kept: list[int]
) -> Iterator[tuple[int, int]]:
    for index, alias in enumerate(aliases):
        if index > kept[-1]:
            yield tree.span(aliases[index - 1])[1], tree.span(alias)[1]
        elif index not in kept:
            yield tree.span(alias)[0], tree.span(aliases[index + 1])[0]


def _whole_line(tree: Tree, statement: Node) -> Iterator[tuple[int, int]]:
    line = tree.parent(statement)
    if isinstance(line, cst.SimpleStatementLine) and len(line.body) == 1:
        block = small_statements(tree.parent(line))
        if any(not isinstance(each, cst.Import | cst.ImportFrom) for each in block):
            yield tree.line_starts[tree.position(line).start.line - 1], _line_after(tree, line)
