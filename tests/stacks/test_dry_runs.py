"""Full-size jobs of torchtitan and transformers under `rankwise dry-run`."""

import json
import runpy

import pytest

from tests.support import run_command

TITAN = """
model = {name = "llama3", flavor = "8B", hf_assets_path = "tokenizer"}
training = {seq_len = 8192, local_batch_size = 1, dataset = "c4_test", dataset_path = "data"}
activation_checkpoint = {mode = "selective", selective_ac_option = "op"}
"""
PIPELINED = (
    "--model.name hooked_llama3 --experimental.custom_import torchtitan_hooks "
    "--parallelism.pipeline_parallel_degree 2 --training.local_batch_size 2"
)


@pytest.fixture
def answer(tmp_path, environment):
    def answer(*arguments):
        options = ["--device", "virtual-cuda", "--json", "-"]
        ran = run_command("dry-run", *options, *arguments, cwd=tmp_path, env=environment, timeout=800)
        assert ran.stdout, ran.stderr
        return ran, json.loads(ran.stdout)

    return answer


@pytest.fixture
def dry_run(answer):
    def dry_run(*arguments):
        ran, told = answer(*arguments)
        assert ran.returncode == 0, ran.stderr
        assert told["fits"]
        assert all(figures["steps"] == 2 for figures in told["simulated"])
        return told["kinds_of_rank"][0]

    return dry_run


@pytest.fixture
def titan(jobs, tmp_path):
    """The arguments that train torchtitan's Llama 3 8B on 64 ranks."""
    tiny = runpy.run_path(jobs / "tiny.py")
    for folder in ("tokenizer", "data"):
        (tmp_path / folder).mkdir()
    tiny["word_tokenizer"]().save(str(tmp_path / "tokenizer/tokenizer.json"))
    (tmp_path / "data/data.json").write_text(
        f"{json.dumps({'text': ' '.join(tiny['SENTENCES'] * 8)})}\n" * 64
    )
    (tmp_path / "job.toml").write_text(TITAN)
    return ["-n", 64, "-m", "torchtitan.train", "--job.config_file", "job.toml"]


def test_torchtitan_llama3_8b_on_64_ranks(dry_run, titan):
    kind = dry_run(*titan)
    assert kind["kinds"]["optimizer state"] == pytest.approx(8.03e9 * 8 / 64, rel=0.01)


@pytest.mark.parametrize("faults", ["", "shape-mismatch stream-race", "deadlock"])
def test_faults_planted_in_a_pipeline_of_llama3_8b(faults, answer, titan, jobs, environment):
    environment["FAULTS"] = faults
    ran, told = answer(*titan, *PIPELINED.split())
    assert {finding["code"] for finding in told["findings"]} == set(faults.split()), ran.stderr
    assert ran.returncode == (1 if faults else 0)
    script = jobs / "torchtitan_hooks.py"
    lines = script.read_text().splitlines()
    for finding in told["findings"]:
        shown = [lines[at["line"] - 1] for at in finding["locations"] if at["path"] == str(script)]
        assert shown[0].endswith(f"# planted: {finding['code']}"), finding
    if not faults:
        assert told["fits"]
        assert {figures["rank"]: figures["steps"] for figures in told["simulated"]} == dict.fromkeys(
            (0, 31, 32, 63), 2
        )


def test_trainer_with_fsdp2_on_7b_leaves_the_real_checkpoint(dry_run, jobs, tmp_path):
    real = tmp_path / "trained/checkpoint-2/trainer_state.json"
    real.parent.mkdir(parents=True)
    real.write_text("real")
    kind = dry_run("-n", 8, jobs / "large_trainer.py")
    assert kind["kinds"]["optimizer state"] == pytest.approx(6.74e9 * 8 / 8, rel=0.01)
    assert real.read_text() == "real"
    assert all(path.stat().st_size < 2**20 for path in real.parent.rglob("*"))
