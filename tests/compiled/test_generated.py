"""A line of a file that Inductor wrote stands for the program's lines."""

from rankwise.support.frames import Route, route_of, with_origins
from rankwise.support.generated import origin_comment

NAME = "c" + "ab" + "x" * 49 + ".py"
LIBRARY = "/env/site-packages/models/layers.py"


def generated(tmp_path, *lines):
    path = tmp_path / "ab" / NAME
    path.parent.mkdir()
    path.write_text("\n".join(lines))
    return str(path)


def test_a_line_has_the_nearest_origin_above_it_in_its_function(tmp_path):
    odd = ('/my "work"/é\n.py', 7)
    path = generated(
        tmp_path,
        "def call(args):",
        "    " + origin_comment([(LIBRARY, 30), odd]),
        "    first()",
        "    " + origin_comment([]),
        "    second()",
        "    " + origin_comment([("train.py", 9)]),
        "def partition(args):",
        "    third()",
    )
    caller = ("main.py", 2)
    assert route_of([(path, 3), caller]) == Route(odd, ((LIBRARY, 30),))
    assert route_of([(path, 5), caller]) == route_of([(path, 8), caller]) == Route(caller)


def test_a_file_from_another_machine_gives_way_to_its_caller():
    assert route_of([(f"/var/cache/ab/{NAME}", 80), ("train.py", 4)]) == Route(("train.py", 4))
    assert route_of([(f"/var/cache/other/{NAME}", 80)]) == Route((f"/var/cache/other/{NAME}", 80))


def test_the_compiled_functions_frame_is_dropped_but_not_the_call_of_backward(tmp_path):
    path = generated(tmp_path, origin_comment([("train.py", 9)]), "run()")
    forward = [(path, 2), ("train.py", 7), ("train.py", 20)]
    assert list(with_origins(forward)) == [("train.py", 9), ("train.py", 20)]
    backward = [(path, 2), ("/env/site-packages/torch/autograd/graph.py", 1), ("train.py", 21)]
    assert list(with_origins(backward)) == [("train.py", 9), *backward[1:]]
