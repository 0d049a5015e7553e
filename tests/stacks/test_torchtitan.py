"""Two releases of torchtitan, with plain and with flex attention, started as its run_train.sh starts it."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest

LAUNCHER = "torchrun --nproc_per_node=2 --rdzv_backend c10d --rdzv_endpoint=localhost:0 "
LAUNCHER += "--local-ranks-filter 0 --role rank --tee 3"
LATER_OPTIONS = (
    "--module llama3 --config llama3_debugmodel --hf_assets_path tokenizer --dataloader.dataset_path data "
    "--training.steps 3 --training.seq_len 32 --training.local_batch_size 1 --training.disable_cuda_graphs "
    "--debug.seed 0 --metrics.disable_color_printing --comm.train_timeout_seconds 600 "
    "--parallelism.spmd_backend partial_dtensor"  # Its default needs torch 2.14.
)
JOB = """
model = {name = "logged_llama3", flavor = "debugmodel", hf_assets_path = "tokenizer"}
training = {steps = 3, seq_len = 16, local_batch_size = 2, dataset = "c4_test", dataset_path = "data"}
lr_scheduler = {warmup_steps = 1}
metrics = {log_freq = 1}
checkpoint = {enable = true}
experimental = {custom_import = "torchtitan_model"}
"""


@pytest.fixture(autouse=True)
def tokenizer_and_data(jobs, tmp_path):
    tiny = runpy.run_path(jobs / "tiny.py")
    for folder in ("tokenizer", "data"):
        (tmp_path / folder).mkdir()
    tiny["word_tokenizer"]().save(str(tmp_path / "tokenizer/tokenizer.json"))
    (tmp_path / "data/data.json").write_text(
        "\n".join(json.dumps({"text": text}) for text in tiny["SENTENCES"] * 8)
    )


def test_llama_with_fsdp2(launch, jobs, tmp_path):
    (tmp_path / "job.toml").write_text(JOB)
    launched = launch(*LAUNCHER.split(), "-m", "torchtitan.train", "--job.config_file", "job.toml")
    launched.check_errors(jobs / "torchtitan_model.py", ["titan"])
    launched.check_trained("titan")
    assert "Training completed" in launched.output


def test_compiled_llama_with_flex_attention_agrees_with_eager(launch, jobs, environment, tmp_path):
    environment["PYTHONPATH"] = str(Path(sys.prefix, "later-torchtitan"))
    special = {"bos_token": "<bos>", "eos_token": "<eos>"}
    (tmp_path / "tokenizer/tokenizer_config.json").write_text(json.dumps(special))
    command = [*LAUNCHER.split(), jobs / "later_torchtitan.py", *LATER_OPTIONS.split()]

    def losses_and_norms(device, *options):
        launched = launch(*command, *options, device=device)
        assert (launched.status, launched.findings) == (0, []), launched
        steps = re.findall(r"loss: +(\S+) +grad_norm: +(\S+)", launched.output)
        assert len(steps) == 3, launched
        return [float(number) for step in steps for number in step]

    eager = losses_and_norms("virtual-cuda")
    assert eager[4] < eager[0] - 1
    assert losses_and_norms("virtual", "--compile.enable") == pytest.approx(eager, rel=0.01)
