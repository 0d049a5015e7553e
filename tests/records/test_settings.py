import codecs

import pytest

from rankwise.config.settings import Settings, load_project
from rankwise.support.errors import UsageError
from rankwise.support.units import parse_size

TEXT = '[tool.rankwise]\ndevice = "virtual"\nvirtual-memory = "2 GB"\n'


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode(),
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.encode("utf-16"),
        TEXT.replace("virtual-memory", "Virtual_Memory").replace("rankwise", "Rankwise").encode(),
    ],
)
def test_a_file_as_people_save_it(tmp_path, data):
    (tmp_path / "pyproject.toml").write_bytes(data)
    assert load_project(tmp_path).settings == Settings(device="virtual", virtual_memory="2 GB")


def test_the_nearest_table_is_used_up_to_the_top_of_the_repository(tmp_path):
    package = tmp_path / "repository/package"
    package.mkdir(parents=True)
    (tmp_path / "pyproject.toml").write_text(TEXT)
    (package / "pyproject.toml").write_text("[project]\nname = 'it'")
    assert load_project(package).root == tmp_path
    (package.parent / ".git").mkdir()
    assert load_project(package) == (package, Settings())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[tool.rankwise", "not valid TOML"),
        ("[tool]\nrankwise = 3", "must be a table"),
        ("[tool.rankwise]\ntimeout = -1", "timeout"),
        ("[tool.rankwise]\nvirtual-memory = 'lots'", "not a size"),
        ("[tool.rankwise]\nwarm-start = true\nwarm_start = false", "set twice"),
        ("[tool.rankwise]\nignore = " + "[" * 5000 + "]" * 5000, "nest"),
    ],
    ids=range(6),
)
def test_mistakes_are_named(tmp_path, text, cause):
    (tmp_path / "pyproject.toml").write_text(text)
    with pytest.raises(UsageError, match=cause):
        load_project(tmp_path)


@pytest.mark.parametrize(
    ("text", "size"),
    [("200MiB", 200 * 2**20), (" 1.5 GB", 1_500_000_000), ("512m", 2**29), ("1_000 bytes", 1000), (7, 7)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "-1MB", "1,5 GB", "MB", True, float("nan"), None])
def test_what_is_not_a_size(text):
    with pytest.raises(UsageError, match="not a size"):
        parse_size(text)
