"""transformers' Trainer. Each job has one fault, in a callback of the kind that people add."""

import sys

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from tiny import SENTENCES, chat_tokenizer, language_model, train, training_options
from transformers import DataCollatorForLanguageModeling, Trainer, TrainerCallback, TrainingArguments


def make_trainer(job, model, callback=None, **options):
    tokenizer = chat_tokenizer()
    rows = [tokenizer(sentence) for sentence in SENTENCES]
    return Trainer(
        model,
        TrainingArguments(**training_options(job), eval_strategy="steps", eval_steps=2, **options),
        DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=rows,
        eval_dataset=rows[:5],
        callbacks=[callback] if callback else [],
    )


class CountsTokens(TrainerCallback):
    def on_step_end(self, args, state, control, **parts):
        self.tokens = torch.full((), 8.0, device=args.device)
        with torch.cuda.stream(torch.cuda.Stream()):
            dist.all_reduce(self.tokens)  # ddp: stream-race
        torch.cuda.synchronize()


class LogsWeights(TrainerCallback):
    def on_step_end(self, args, state, control, model, **parts):
        shard = model.lm_head.weight.detach().to_local().to("cpu", non_blocking=True)  # fsdp2: host-race
        self.norm = shard.norm()


class AveragesAdapters(TrainerCallback):
    def on_step_end(self, args, state, control, model, **parts):
        adapter = next(weight for weight in model.parameters() if weight.requires_grad)
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            average = adapter.detach() * 0.1  # lora: stream-race
        self.size = average.norm()
        torch.cuda.synchronize()


class LogsRouter(TrainerCallback):
    def on_step_end(self, args, state, control, model, **parts):
        router = model.model.layers[0].mlp.gate.weight.detach()
        load = router.sum(1).to("cpu", non_blocking=True)  # moe: host-race
        self.busiest = load.argmax()
        self.idlest = load.argmin()


def ddp():
    return make_trainer(
        "ddp", language_model(), CountsTokens, fp16=True, tf32=True, gradient_accumulation_steps=2
    )


def fsdp2():
    return make_trainer(
        "fsdp2", language_model(), LogsWeights, bf16=True, fsdp=True, fsdp_config={"version": 2}
    )


def lora():
    model = get_peft_model(language_model(), LoraConfig(task_type="CAUSAL_LM", r=2))
    return make_trainer("lora", model, AveragesAdapters, bf16=True, gradient_checkpointing=True)


def moe():
    model = language_model("mixtral", num_local_experts=4, output_router_logits=True)
    return make_trainer("moe", model, LogsRouter, bf16=True)


def evaluates_alone():
    """This fault ends the run, so the job comes last."""
    trainer = make_trainer("evaluates_alone", language_model())
    if trainer.is_world_process_zero():
        trainer.evaluate()  # evaluates_alone: missing-rank
    sys.exit()


if __name__ == "__main__":
    for job in sys.argv[1:]:
        train(job, globals()[job]())
    dist.destroy_process_group()
