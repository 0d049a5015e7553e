"""A tokenizer, a few sentences and random language models, so that nothing is downloaded."""

from tokenizers import Tokenizer, models, pre_tokenizers

SENTENCES = [
    f"{who} {does} the {what}"
    for who in ("cat", "dog")
    for does in ("sees", "eats")
    for what in ("fish", "bird", "ball", "tree")
]
WORDS = ["<pad>", "<bos>", "<eos>", "<unk>", "user", "assistant", *sorted({*" ".join(SENTENCES).split()})]


def word_tokenizer():
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


def chat_tokenizer():
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(
        tokenizer_object=word_tokenizer(),
        **{f"{name}_token": f"<{name}>" for name in ("pad", "bos", "eos", "unk")},
        chat_template="{% for turn in messages %}{{ turn.role }} {{ turn.content }} <eos> {% endfor %}"
        "{% if add_generation_prompt %}assistant {% endif %}",
    )


def language_model(kind="llama", seed=0, **sizes):
    from transformers import AutoConfig, AutoModelForCausalLM, set_seed

    set_seed(seed)
    config = AutoConfig.for_model(
        kind,
        vocab_size=32,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        **sizes,
    )
    return AutoModelForCausalLM.from_config(config)


def training_options(job):
    return {
        "output_dir": job,
        "max_steps": 3,
        "per_device_train_batch_size": 2,
        "logging_steps": 1,
        "save_steps": 2,
        "report_to": "none",
        "disable_tqdm": True,
    }


def train(job, trainer):
    from evidence import leave_evidence

    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    leave_evidence(job, next(trainer.model.parameters()).device, losses)
