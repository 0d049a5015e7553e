"""The stager in real distributed saves, and on the virtual device with its stream checker."""

import pytest

from tests.staging import on_ranks
from tests.support import run_on_ranks


def values_of(function, *arguments, **options):
    ran = run_on_ranks(function, *arguments, **options)
    assert ran.codes == [], ran
    return ran.values


def test_copies_are_pinned_and_shared_as_asked():
    (seen,) = values_of(on_ranks.flags, ranks=1, device="virtual")
    assert seen.pop((None, False)) == {(True, False)}
    assert len(seen) == 4
    assert seen == {request: {request} for request in seen}


def test_any_host_tensor_can_be_pinned():
    assert values_of(on_ranks.pin_and_unpin, ranks=1, device="virtual") == [[True, True, True, False]]


def test_lazy_sign_bits_do_not_hide_pinning():
    assert values_of(on_ranks.pin_a_conjugate_that_torch_pinned, ranks=1, device="virtual") == [(True, True)]


def test_a_state_on_the_host_waits_for_the_copies_that_fill_it():
    assert values_of(on_ranks.stage_a_state_that_is_being_offloaded, ranks=1, device="virtual") == [[2]]


def test_copies_are_ordered_with_training_on_its_own_stream():
    expected = [[value, 2 * value, value - 1j] for value in (1, 3, 5, 7)]
    assert values_of(on_ranks.stage_between_steps_on_a_stream, device="virtual") == [expected] * 2


@pytest.mark.parametrize(("device", "other_size"), [("cpu", 3), ("virtual", 1)])
def test_overlapping_saves_of_fsdp2_load_back_exactly_at_any_world_size(device, other_size, tmp_path):
    steps = 4
    (expected, loaded), _ = values_of(on_ranks.train_with_overlapping_saves, tmp_path, steps, device=device)
    assert expected[0] != expected[1]
    assert loaded == expected
    resharded = values_of(on_ranks.load_each, tmp_path, steps, ranks=other_size, device=device)
    assert resharded == [expected] * other_size

    def sizes(name):
        return {path.name: path.stat().st_size for path in (tmp_path / name).glob("*.distcp")}

    assert len(sizes("plain")) == 2
    assert all(sizes(str(steps - 1))[name] <= size for name, size in sizes("plain").items())


def test_a_checkpoint_process_writes_what_was_staged():
    assert values_of(on_ranks.save_from_a_process, ranks=1, device="virtual") == [4]


@pytest.mark.parametrize("device", ["cpu", "virtual"])
def test_dtensors_and_sharded_tensors(device):
    assert values_of(on_ranks.stage_distributed_tensors, device=device) == [[[7], [7]]] * 2
