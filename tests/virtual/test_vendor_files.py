"""A file describes a further vendor, and the virtual device follows it."""

import pytest
import torch
import torch.distributed as dist

from rankwise.config.settings import load_project
from rankwise.devices.vendor_file import read_vendor_file
from rankwise.session.device_choice import choose
from rankwise.staging import PinError, pin
from rankwise.support.errors import UsageError
from tests.support import run_on_ranks

NAMES = 'format = 1\nkind = "acme"\nbackend = "accl"\n'
RULES = """
missing-dtypes = ["float64"]
sent-dtypes = ["float32", "int16", "int64", "uint8"]
reduced-dtypes = ["float32", "int64"]
reductions = ["sum", "bor"]
missing-calls = ["gather"]
splits-groups = false
pins-in-place = false
"""


def settings_with(folder, *files):
    names = [f"vendor{number}.toml" for number in range(len(files))]
    for name, text in zip(names, files, strict=True):
        (folder / name).write_text(text)
    (folder / "pyproject.toml").write_text(f"[tool.rankwise]\nvendors = {names}\n")
    (folder / "tests").mkdir()
    return load_project(folder / "tests").settings


def test_the_device_follows_the_file(tmp_path):
    settings = settings_with(tmp_path, NAMES + RULES)
    assert str(choose("virtual-acme", 2, settings)) == (
        "virtual-acme (accl): the virtual device posing as ACME with no float64, not a GPU"
    )

    def program(world):
        assert (world.device.type, dist.get_backend(), torch.acme.device_count()) == ("acme", "accl", 2)
        bits, short = torch.tensor([1 << world.rank]).acme(), torch.tensor([world.rank + 5]).short().acme()
        dist.all_reduce(bits, dist.ReduceOp.BOR)
        dist.broadcast(short, 0)
        assert (bits.item(), short.item()) == (3, 5)
        half = bits.half()
        for call, message in (
            (lambda: bits.double(), "float64 is not supported on acme"),
            (lambda: dist.broadcast(half, 0), "not supported for accl process group"),
            (lambda: dist.all_reduce(short), "not supported for accl in a reduction"),
            (lambda: dist.all_reduce(bits, dist.ReduceOp.MAX), "Cannot use ReduceOp.MAX with ACCL"),
            (lambda: dist.gather(bits, None if world.rank else [bits + 1, bits + 2]), "not support gather"),
        ):
            with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
                call()
        with pytest.raises(PinError, match="cannot pin memory in place on acme"):
            pin(torch.ones(4))
        assert not dist.group.WORLD._get_backend(world.device).supports_splitting

    ran = run_on_ranks(program, device="virtual-acme", settings=settings)
    assert not ran.findings, ran


def test_a_file_as_people_save_it(tmp_path):
    clean, saved = tmp_path / "clean.toml", tmp_path / "saved.toml"
    clean.write_text(NAMES + RULES)
    text = (NAMES + RULES).replace("-", "_").replace('"float64', '" torch.Float64').replace("acme", "ACME")
    saved.write_text(text.replace("format", "Format"), encoding="utf-8-sig", newline="\r\n")
    assert read_vendor_file(saved) == read_vendor_file(clean)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no format"),
        ("format = 2\nnew-key = 1", "has format 2, and this Rankwise reads `format = 1`"),
        ("format = 1", "missing required field `kind`"),
        ("format = ", "not valid TOML"),
        (NAMES.replace("acme", "cuda"), "the kind cuda is torch's or Rankwise's own"),
        (NAMES.replace("accl", "a:b"), "the backend must be a word"),
        (NAMES.replace("acme", "linalg"), "torch uses that name"),
        (NAMES + 'missing-calls = ["allreduce"]', "did you mean 'all_reduce'"),
        (NAMES + 'sent-dtypes = "float32"', "Expected `array`"),
        (NAMES + "split-groups = false", "did you mean 'splits-groups'"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    name = "virtual-linalg" if "linalg" in text else "virtual-acme"
    with pytest.raises(UsageError, match=message):
        choose(name, 2, settings_with(tmp_path, text))


def test_two_files_cannot_describe_one_vendor(tmp_path):
    with pytest.raises(UsageError, match=r"vendor1\.toml describes acme, as an earlier file"):
        choose("virtual-acme", 2, settings_with(tmp_path, NAMES, NAMES))
