"""`same_as` in real pytest. One run serves all the assertions."""

import pytest

from tests.runner.suite import run_suite

SUITE = """
def train(world, divisor):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4)
    batch = torch.randn(4, 4).chunk(world.size)[world.rank]
    model(batch).square().mean().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
        parameter.grad /= divisor
    return model, batch

@pytest.mark.ranks(2, reuse=True)
@pytest.mark.same_as()
def test_mean(world):
    model, batch = train(world, world.size)
    assert torch.equal(model(batch), torch.nn.functional.linear(batch, model.weight, model.bias))

@pytest.mark.ranks(2)
@pytest.mark.same_as(ranks=1)
def test_sum(world):
    train(world, 1)

@pytest.mark.ranks(2)
@pytest.mark.same_as(1)
def test_skipped_alone(world):
    if world.size == 1:
        pytest.skip("needs a peer")
    meet()

@pytest.mark.ranks(2)
@pytest.mark.same_as(1)
def test_always_skipped():
    pytest.skip("not today")

@pytest.mark.ranks(2)
@pytest.mark.same_as(rank=1)
def test_misspelt():
    pass

@pytest.mark.same_as(1)
def test_without_ranks():
    pass
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_suite(tmp_path_factory.mktemp("suite"), SUITE, "--strict-markers")


def test_only_a_test_that_was_seen_to_agree_passes(run):
    assert run.statuses == {
        "test_mean": "passed",
        "test_sum": "failed",
        "test_skipped_alone": "failed",
        "test_always_skipped": "skipped",
        "test_misspelt": "error",
        "test_without_ranks": "error",
    }, run


def test_each_failure_names_its_cause(run):
    assert "2.00 times the reference, which is the world size" in run["test_sum"].message
    assert "the reference was skipped" in run["test_skipped_alone"].message
    assert "'ranks'" in run["test_misspelt"].message
    assert "needs @pytest.mark.ranks" in run["test_without_ranks"].message
