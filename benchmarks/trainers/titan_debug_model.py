"""torchtitan's own training of its debug model, on made-up text. Arguments are torchtitan's.

With `--fault`, tensor parallelism averages the last norm's gradient in place of summing it, and
pipelining clips by each stage's own norm.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.tensor import DTensor, Replicate


def write_inputs(folder):
    words = ["<bos>", "<eos>", *(f"w{number}" for number in range(200))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<bos>", "eos_token": "<eos>"}))
    draw = random.Random(0)
    texts = [{"text": " ".join(draw.choices(words[2:], k=40))} for _ in range(64)]
    (folder / "text").mkdir()
    (folder / "text" / "data.json").write_text("\n".join(map(json.dumps, texts)))


def plant_faults():
    from torchtitan.distributed import utils

    clip = utils.clip_grad_norm_

    def clip_wrongly(parameters, *arguments, pp_mesh=None, **options):
        gradient = parameters[-2].grad
        if isinstance(gradient, DTensor) and isinstance(gradient.placements[-1], Replicate):
            gradient.to_local().div_(gradient.device_mesh.size(-1))
        return clip(parameters, *arguments, **options)

    utils.clip_grad_norm_ = clip_wrongly


is_faulty = "--fault" in sys.argv
sys.argv = [argument for argument in sys.argv if argument != "--fault"]
with tempfile.TemporaryDirectory() as name:
    write_inputs(Path(name))
    sys.argv += [
        *("--model.name", "llama3", "--model.flavor", "debugmodel", "--model.hf_assets_path", name),
        *("--training.dataset", "c4_test", "--training.dataset_path", f"{name}/text"),
        *("--training.steps", "2", "--training.seq_len", "16", "--training.local_batch_size", "2"),
        *("--job.dump_folder", name, "--comm.trace_buf_size", "0", "--debug.seed", "0"),
    ]
    from torchtitan import train  # It reads the arguments as it is imported.

    if is_faulty:
        plant_faults()
    train.main(train.Trainer)
