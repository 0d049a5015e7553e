"""Each kind of fault is found, placed and described, and the same program without it gives no finding."""

import functools

import pytest

from tests.compare import programs
from tests.compare.recording_on_ranks import compare_all, references_for

FAULTS = {
    "summed_gradients": (1, "gradient", "2.weight", "2.00 times the reference, which is the world size"),
    "unsummed_gradient": (1, "gradient", "0.weight", "one rank's share only"),
    "bias_on_each_rank": (1, "forward", "2", "off by the bias, which is added 2 times"),
    "gathered_backwards": (1, "forward", "0", "the same values in another order"),
    "padded_rows": (1, "gradient", "0.weight", ""),
    "nan_on_one_rank": (1, "forward", "1", "the first NaN, on rank 1"),
    "blank_buffer": (1, "init", "1.running_var", "all zeros on rank 1"),
    "experts_in_a_list": (1, "gradient", "Linear#2.bias", "2.00 times the reference"),
    "same_experts_everywhere": (1, "init", "experts.1.weight", "several hold those of experts.0.weight"),
    "bare_tensors": (1, "gradient", "parameter 1", ""),
    "flat_optimizer_shard": (1, "gradient", "parameter 0", ""),
    "closure": (1, "gradient", "0.weight", "one rank's share only"),
    "resumed": (3, "update", "0.weight", ""),
    "without_an_optimizer": (1, "forward", "0", ""),
    "sample_repeated_in_evaluation": (3, "input", "Sequential", "8 rows in all, and the reference has 7"),
    "step_lost_in_bfloat16": (1, "update", "2.weight", "it did not change"),
    "frozen_weight_trained": (1, "update", "0.weight", "it changed, and in the reference it does not"),
    "trained_weight_frozen": (1, "update", "0.weight", "it did not change"),
    "teacher_averaged_per_rank": (1, "update", "Sequential#2.0.weight", "1.90 times the reference"),
    "last_step_skipped": (2, "update", "optimizer", "rank 1 took 1 optimizer step, and the reference took 2"),
    "step_beyond_the_limit": (9, "update", "optimizer", "more than 8 optimizer steps"),
    "master_weights": (1, "gradient", "parameter 0", "one rank's share only"),
    "labels_shifted_in_evaluation": (1, "input", "CrossEntropyLoss", "in evaluation"),
}
NO_PASS = {
    "no_model": ("not-compared", "nothing was compared"),
    "other_architecture": ("not-compared", "could not align 2.weight"),
    "never_the_same": ("not-compared", "from its own repeats"),
    "nan_everywhere": ("not-compared", "NaN, first in the output of 1"),
    "masters_of_another_shape": ("not-compared", "no gradient or update could be told from rounding"),
    "fewer_steps": ("diverges", "the run took 1 optimizer step, and the reference took 2"),
    "dropout": ("diverges", "the output of 1 differs from the reference at step 1: the module draws random"),
    "drawn_after_sharding": ("diverges", "other random values of the same size"),
}
WARNINGS = {"evaluation_only_alone": "the run was not seen to", "layer_left_partial": "only as a sum"}


@pytest.fixture(scope="module")
def compared():
    names = [*FAULTS, *NO_PASS, "out_of_room", *WARNINGS, "layer_summed_outside"]
    right = [getattr(programs, name) for name in names]
    wrong = [functools.partial(program, fault=True) for program in right[: len(FAULTS)]]
    references = references_for(right)
    comparisons = compare_all(right + wrong, references + references[: len(wrong)])
    return dict(zip([*names, *(f"{name} with fault" for name in FAULTS)], comparisons, strict=True))


@pytest.mark.parametrize("name", FAULTS)
def test_a_correct_program_agrees(compared, name):
    comparison = compared[name]
    assert (comparison.findings, comparison.first) == ([], None)
    assert any(point.phase == "update" for point in comparison.gaps.points)


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_placed_and_described(compared, name):
    comparison = compared[f"{name} with fault"]
    (finding,), first = comparison.findings, comparison.first
    assert finding.code == "diverges"
    assert (first.step, first.phase, first.name) == FAULTS[name][:3]
    assert FAULTS[name][3] in finding.message


@pytest.mark.parametrize("name", NO_PASS)
def test_what_cannot_be_shown_to_agree_is_no_pass(compared, name):
    (finding,) = compared[name].findings
    assert (finding.code, finding.severity) == (NO_PASS[name][0], "error")
    assert NO_PASS[name][1] in finding.message


def test_the_finding_has_the_line_the_noise_and_what_still_agreed(compared):
    (finding,) = compared["bias_on_each_rank with fault"].findings
    sources = [at.source for at in finding.locations]
    assert sources == [*["F.mse_loss(model(inputs), targets).backward()"] * 2, "def forward(self, inputs):"]
    assert "where the reference's own noise is" in finding.details
    assert "still agreed: the input of 2 at step 1" in finding.details


def test_a_fault_in_a_flat_shard_is_followed_to_a_parameter_with_a_name(compared):
    (finding,) = compared["flat_optimizer_shard with fault"].findings
    assert "it reaches the update of 2.weight" in finding.details


def test_a_pass_lists_what_it_could_not_confirm(compared):
    assert compared["blank_buffer"].not_compared == {
        "the initial value of 1.rank": "it differs, but what was computed from it agrees"
    }


def test_running_out_of_room_is_a_warning_and_gradients_are_still_compared(compared):
    comparison = compared["out_of_room"]
    assert [(finding.code, finding.severity) for finding in comparison.findings] == [
        ("not-compared", "warning")
    ]
    assert {point.phase for point in comparison.gaps.points} == {"init", "gradient", "update"}


@pytest.mark.parametrize("name", WARNINGS)
def test_what_may_have_happened_unseen_is_a_warning(compared, name):
    (finding,) = compared[name].findings
    assert (finding.code, finding.severity) == ("not-compared", "warning")
    assert WARNINGS[name] in finding.message


def test_a_sum_that_reaches_a_module_is_seen(compared):
    assert compared["layer_summed_outside"].findings == []


@pytest.mark.slow
def test_a_compiled_evaluation_and_a_resume_by_state_dict():
    right = [programs.compiled_evaluation, programs.resumed_by_state_dict]
    wrong = [functools.partial(program, fault=True) for program in right]
    compiled, resumed, shifted, restarted = compare_all(right + wrong, references_for(right) * 2)
    assert compiled.findings == resumed.findings == []
    assert (shifted.first.phase, shifted.first.name) == ("input", "Sequential")
    assert (restarted.first.step, restarted.first.phase, restarted.first.name) == (3, "update", "0.weight")


@pytest.mark.slow
def test_a_compiled_model_and_an_optimizer_of_optimizers():
    right = [programs.compiled, programs.optimizer_of_optimizers]
    wrong = [functools.partial(program, fault=True) for program in right]
    compiled, nested, unsummed, undecayed = compare_all(right + wrong, references_for(right) * 2)
    assert compiled.findings == nested.findings == []
    assert compiled.not_compared["the output of 1"] == "only in the reference"
    assert "one rank's share only" in unsummed.findings[0].message
    assert "weight_decay is 0 where the reference has 0.01" in undecayed.findings[0].message


def test_draws_can_be_taken_out():
    drawing = [programs.dropout, programs.drawn_after_sharding, programs.drawn_apart_and_split]
    faulty = functools.partial(programs.summed_gradients, fault=True)
    references = references_for([*drawing, faulty], same_weights=True, no_dropout=True)
    *agreeing, wrong = compare_all([*drawing, faulty], references)
    assert [comparison.findings for comparison in agreeing] == [[], [], []]
    assert wrong.first.name == "2.weight"


def test_a_layer_that_computes_differently_on_another_device_is_named():
    references = references_for([programs.layer_by_device])
    (comparison,) = compare_all([programs.layer_by_device], references, ranks=1, device="virtual")
    assert (comparison.first.phase, comparison.first.name) == ("forward", "1")
