"""TRL's trainers. Each job has one fault, in the part that people write themselves."""

import sys

import torch
import torch.distributed as dist
from datasets import Dataset
from tiny import SENTENCES, chat_tokenizer, language_model, train, training_options
from transformers import TrainerCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from trl.experimental.gkd import GKDConfig, GKDTrainer


class LogsLoss(SFTTrainer):
    def training_step(self, *arguments, **options):
        loss = super().training_step(*arguments, **options)
        logged = loss.to("cpu", non_blocking=True)  # sft: host-race
        self.last_loss = logged.item()
        return loss


class AveragesLoss(DPOTrainer):
    def training_step(self, *arguments, **options):
        loss = super().training_step(*arguments, **options)
        self.total = loss.clone()
        with torch.cuda.stream(torch.cuda.Stream()):
            dist.all_reduce(self.total)  # dpo: stream-race
        torch.cuda.synchronize()
        return loss


def reward_length(completions, **columns):
    lengths = torch.tensor([float(len(completion)) for completion in completions], device="cuda")
    rewards = lengths.to("cpu", non_blocking=True)  # grpo: host-race
    return (rewards / 10).tolist()


class TracksStudent(TrainerCallback):
    def on_step_end(self, args, state, control, model, **parts):
        side = torch.cuda.Stream()
        with torch.cuda.stream(side):
            self.norm = model.lm_head.weight.detach().norm()  # gkd: stream-race
        torch.cuda.synchronize()


def sft():
    rows = Dataset.from_dict({"text": SENTENCES})
    config = SFTConfig(**training_options("sft"))
    return LogsLoss(language_model(), config, train_dataset=rows, processing_class=chat_tokenizer())


def dpo():
    rows = Dataset.from_list([{"prompt": text, "chosen": " fish", "rejected": " tree"} for text in SENTENCES])
    config = DPOConfig(**training_options("dpo"))
    models = language_model(), language_model()
    return AveragesLoss(*models, args=config, train_dataset=rows, processing_class=chat_tokenizer())


def grpo():
    rows = Dataset.from_dict({"prompt": SENTENCES})
    config = GRPOConfig(**training_options("grpo"), num_generations=2, max_completion_length=4)
    return GRPOTrainer(
        language_model(), reward_length, config, train_dataset=rows, processing_class=chat_tokenizer()
    )


def gkd():
    chats = [
        [{"role": "user", "content": text}, {"role": "assistant", "content": "fish"}] for text in SENTENCES
    ]
    return GKDTrainer(
        language_model(),
        language_model(seed=1),
        GKDConfig(**training_options("gkd"), max_new_tokens=4),
        train_dataset=Dataset.from_dict({"messages": chats}),
        processing_class=chat_tokenizer(),
        callbacks=[TracksStudent],
    )


if __name__ == "__main__":
    for job in sys.argv[1:]:
        train(job, globals()[job]())
    dist.destroy_process_group()
