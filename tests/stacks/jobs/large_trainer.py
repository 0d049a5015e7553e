"""transformers' Trainer with FSDP2 on the default Llama configuration, which has 7 billion parameters."""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments

arguments = TrainingArguments(
    output_dir="trained",
    bf16=True,
    per_device_train_batch_size=1,
    max_steps=1000,
    logging_steps=1,
    save_steps=2,
    report_to="none",
    disable_tqdm=True,
    fsdp=True,
    fsdp_config={"version": 2, "activation_checkpointing": True},
)
model = AutoModelForCausalLM.from_config(LlamaConfig(use_cache=False))
samples = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32000, (1024, 2048))]
Trainer(model, arguments, train_dataset=samples).train()
