import tempfile
import textwrap
from pathlib import Path

from rankwise.lint import Mode, lint_paths

CONSTANT = 'DEVICE_TYPE = getattr(torch.accelerator.current_accelerator(), "type", "cuda")'
IMPORTS = "import unittest\n\nimport pytest\nimport torch\nimport torch.distributed as dist\n"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())


def _lint(source, mode, others, options):
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), {".git/HEAD": "", "case.py": source, **(others or {})})
        path = Path(folder, "case.py")
        [result] = lint_paths([path], mode, options)
        assert not [each for each in result.findings if each.code in ("syntax-error", "unreadable-file")]
        data = path.read_bytes()
        if result.fixed:
            compile(data, "case.py", "exec")
            assert lint_paths([path], mode, options)[0].fixed == 0
            assert path.read_bytes() == data
        return result.findings, data


def findings(body, *, header=IMPORTS, others=None, **options):
    return _lint(header + textwrap.dedent(body), Mode.CHECK, others, options)[0]


def flagged(body, code, **options):
    """The text of each line that is reported under the code."""
    return [each.locations[0].source for each in findings(body, **options) if each.code == code]


def fixed_file(source, *, others=None, **options):
    """Also checks that the result compiles, and that a second fix changes nothing."""
    data = _lint(source, Mode.FIX, others, options)[1]
    return data if isinstance(source, bytes) else data.decode()


def fixed(body, **options):
    """The body after the fix, without the imports and the constant above it."""
    text = fixed_file(
        f"{IMPORTS}\n# body\n{textwrap.dedent(body)}\nunittest, pytest, torch, dist\n", **options
    )
    return text.partition("# body\n")[2].removesuffix("\nunittest, pytest, torch, dist\n")


def is_left_alone(body, **options):
    return fixed(body, **options) == textwrap.dedent(body)
