import pytest

from tests.runner.suite import run_suite

BAD = {
    "0": "from 1 up",
    "True": "from 1 up",
    "'2'": "from 1 up",
    "10**9": "past the limit of 256",
    "range(1, 10**12)": "past the limit of 256",
    "[]": "empty",
    "2, 4": "as one list",
    "2, min=2": "not both",
    "min=4, max=2": "more than max",
    "2, timout=3": "did you mean 'timeout'",
    "2, timeout='soon'": "number of seconds",
    "2, timeout=float('nan')": "number of seconds",
    "2, reuse='yes'": "True or False",
    "2, devices=7": "a name or a list",
    "2, devices='cdua'": "did you mean 'cuda'",
    "2, requires='all_to_al'": "did you mean 'all_to_all'",
    "2, sanitize={'dedlock': False}": "did you mean 'deadlock'",
    "2, backend='nonesuch'": "nonesuch",
}

SUITE = """
@pytest.mark.ranks(min=3, max=8)
def test_range_takes_the_least(world):
    assert world.size == 3

@pytest.mark.ranks(min=1, max=8)
def test_range_fits_the_devices(world):
    assert world.size == 2

@pytest.mark.ranks
def test_bare(world):
    assert (world.size, dist.get_world_size(), world.rank) == (2, 2, dist.get_rank())

@pytest.mark.ranks(devices=["cpu", "virtual", "xpu"])
def test_devices(world, request):
    assert world.device.type in request.node.name
    for device in ("cpu", world.device):
        total = torch.ones(1, device=device)
        dist.all_reduce(total)
        assert total.item() == 2

@pytest.mark.ranks(devices="cpu", requires=["all_reduce", "streams"])
def test_missing_capability():
    os.abort()

@pytest.mark.ranks(devices="virtual", requires="streams")
def test_present_capability(world):
    assert (world.backend, world.device) == ("vccl", torch.device("virtual", world.rank))

@pytest.mark.ranks(init=False)
def test_own_group(world):
    assert not dist.is_initialized()
    assert (os.environ["RANK"], os.environ["LOCAL_WORLD_SIZE"]) == (str(world.rank), "2")
    for _ in range(3):
        dist.init_process_group("gloo")
        meet()
        dist.destroy_process_group()

@pytest.mark.ranks(4)
def test_mesh(world):
    assert world.mesh().shape == (4,)
    assert world.mesh(2, 2).shape == (2, 2)
    assert world.mesh(dp=-1, tp=2)["tp"].size() == 2
    with pytest.raises(ValueError, match="does not fit 4 ranks"):
        world.mesh(3, -1)

@pytest.mark.ranks(3, init=False)
class TestLayers:
    @pytest.mark.ranks(1)
    def test_the_closest_marker_wins_where_it_speaks(self, world):
        assert (world.size, dist.is_initialized()) == (1, False)

@pytest.mark.parametrize("size", [pytest.param(n, marks=pytest.mark.ranks(n)) for n in (1, 3)])
def test_marks_on_parameters(world, size):
    assert world.size == size

def test_unmarked(world):
    pass
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    bad = [f"@pytest.mark.ranks({text})\ndef test_bad_{index}(): pass\n" for index, text in enumerate(BAD)]
    return run_suite(tmp_path_factory.mktemp("marker"), SUITE + "".join(bad), device=None)


def test_good_markers_run_as_they_say(run):
    others = {
        name: status for name, status in run.statuses.items() if status != "passed" and "bad" not in name
    }
    assert others == {
        "test_devices[xpu]": "skipped",
        "test_missing_capability": "skipped",
        "test_unmarked": "error",
    }
    assert {"test_devices[cpu]", "test_devices[virtual]"} < run.statuses.keys()


def test_skips_and_errors_give_their_reason(run):
    assert "no xpu device" in run["test_devices[xpu]"].message
    assert "streams" in run["test_missing_capability"].message
    assert "all_reduce" not in run["test_missing_capability"].message
    assert "@pytest.mark.ranks" in run["test_unmarked"].message


def test_auto_says_which_device_and_why(run):
    assert run.output.count("rankwise: using ") == 1


@pytest.mark.parametrize(("index", "cause"), list(enumerate(BAD.values())), ids=list(BAD))
def test_a_bad_marker_is_an_error_of_that_test(run, index, cause):
    outcome = run[f"test_bad_{index}"]
    assert outcome.status == "error"
    assert cause.lower() in outcome.message.lower()


def test_options_choose_the_devices_and_the_size(tmp_path):
    source = """
        @pytest.mark.ranks(2)
        def test_it(world):
            assert world.size == 3

        @pytest.mark.ranks(devices="xpu")
        def test_other(): pass
    """
    run = run_suite(tmp_path, source, "--rankwise-ranks=3", device="CPU, virtual")
    assert run.statuses == {"test_it[cpu]": "passed", "test_it[virtual]": "passed", "test_other": "skipped"}


@pytest.mark.parametrize(
    ("configuration", "options", "cause"),
    [
        ("", ["--rankwise-device=xpu"], "no xpu device"),
        ("", ["--rankwise-device=,"], "no device is named"),
        ("", ["--rankwise-ranks=5000"], "past the limit"),
        ("", ["--rankwise-json=."], "it is a folder"),
        ("timeuot = 3", [], "did you mean 'timeout'"),
        ("timeout = 'long'", [], "timeout"),
        ("ignore = ['dedlock']", [], "did you mean 'deadlock'"),
    ],
)
def test_bad_options_and_configuration_get_one_line(tmp_path, configuration, options, cause):
    (tmp_path / "pyproject.toml").write_text(f"[tool.rankwise]\n{configuration}")
    run = run_suite(tmp_path, None, *options, device=None)
    [line] = run.output.strip().splitlines()
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert cause in line
