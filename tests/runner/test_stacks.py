import pytest

import rankwise
from rankwise.launch.process.stacks import Frame, Stack


@pytest.mark.parametrize(
    ("path", "is_communicating"),
    [
        ("../torch/distributed/distributed_c10d.py", True),
        ("_torch/comm/hooks.py", True),
        ("plugin/rank/protocol.py", False),
        ("support/frames.py", False),
        ("launch/wire.py", False),
        ("a_new_folder/anything.py", False),
    ],
)
def test_a_rank_that_reports_its_failure_is_not_taken_for_one_that_waits(path, is_communicating):
    thread = (Frame(f"{rankwise.__path__[0]}/{path}", 1, "inner"), Frame("test_it.py", 1, "test_it"))
    assert Stack((thread,)).is_communicating == is_communicating
