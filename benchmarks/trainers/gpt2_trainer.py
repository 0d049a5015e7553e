"""transformers' Trainer on a small GPT-2 with padded samples, dropout and evaluation.

With `fault`, each rank averages the loss over its own tokens, as Trainer once did.
"""

import os
import sys
import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

set_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=2, n_head=2))
tokens = torch.randint(1, 64, (32, 16))
masks = torch.arange(16) < torch.randint(4, 17, (32, 1))
rows = [
    {"input_ids": row * mask, "attention_mask": mask.long(), "labels": row.where(mask, -100)}
    for row, mask in zip(tokens, masks, strict=True)
]
batch = 8 // int(os.environ["WORLD_SIZE"])
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=3,
        per_device_train_batch_size=batch,
        per_device_eval_batch_size=batch,
        average_tokens_across_devices="fault" not in sys.argv,
        eval_strategy="steps",
        eval_steps=3,
        learning_rate=1e-3,
        save_strategy="no",
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:16]).train()
