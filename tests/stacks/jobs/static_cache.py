"""`generate` with a static cache, which transformers compiles by itself on CUDA."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=64,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    initializer_range=0.5,
    eos_token_id=None,
)
model = LlamaForCausalLM(config).to("cuda").eval()
prompt = torch.randint(64, (2, 5), device="cuda")
options = {"max_new_tokens": 8, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
eager = model.generate(prompt, **options)
static = model.generate(prompt, cache_implementation="static", **options)
assert torch.equal(static.sequences, eager.sequences)
torch.testing.assert_close(static.logits, eager.logits, rtol=1e-3, atol=1e-3)
print("compiled graphs:", torch._dynamo.utils.counters["stats"]["unique_graphs"])
