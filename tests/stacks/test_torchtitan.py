"""torchtitan's latest release with plain attention, started as its run_train.sh starts it."""

import json
import runpy

LAUNCHER = "torchrun --nproc_per_node=2 --rdzv_backend c10d --rdzv_endpoint=localhost:0 "
LAUNCHER += "--local-ranks-filter 0 --role rank --tee 3 -m torchtitan.train --job.config_file job.toml"
JOB = """
model = {name = "logged_llama3", flavor = "debugmodel", hf_assets_path = "tokenizer"}
training = {steps = 3, seq_len = 16, local_batch_size = 2, dataset = "c4_test", dataset_path = "data"}
lr_scheduler = {warmup_steps = 1}
metrics = {log_freq = 1}
checkpoint = {enable = true}
experimental = {custom_import = "torchtitan_model"}
"""


def test_llama_with_fsdp2(launch, jobs, tmp_path):
    tiny = runpy.run_path(jobs / "tiny.py")
    for folder in ("tokenizer", "data"):
        (tmp_path / folder).mkdir()
    tiny["word_tokenizer"]().save(str(tmp_path / "tokenizer/tokenizer.json"))
    (tmp_path / "data/data.json").write_text(
        "\n".join(json.dumps({"text": text}) for text in tiny["SENTENCES"] * 8)
    )
    (tmp_path / "job.toml").write_text(JOB)
    launched = launch(*LAUNCHER.split())
    launched.check_errors(jobs / "torchtitan_model.py", ["titan"])
    launched.check_trained("titan")
    assert "Training completed" in launched.output
