"""A small transformers model with a layer of each kind, in any release."""

import inspect

import pytest
import torch

transformers = pytest.importorskip("transformers")

RATIOS = [4, 0, 128]
HIDDEN, VOCABULARY, PAD = 64, 50, 0
CACHE = "cache" if "cache" in inspect.signature(transformers.DeepseekV4Model.forward).parameters else "past_key_values"


def small_model(device="cpu", **changes):
    """Every token takes both experts, so that no rounding can change its route."""
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": HIDDEN,
        "moe_intermediate_size": 16,
        "num_hidden_layers": len(RATIOS),
        "num_attention_heads": 4,
        "q_lora_rank": 48,
        "n_routed_experts": 2,
        "num_experts_per_tok": 2,
        "o_groups": 2,
        "o_lora_rank": 32,
        "index_n_heads": 16,
        "index_topk": 16,
        "hc_sinkhorn_iters": 2,
        "compress_ratios": RATIOS,
        "rope_scaling": {"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 65536},
        "pad_token_id": PAD,
        "eos_token_id": None,
        "experts_implementation": "eager",
    }
    torch.manual_seed(0)
    model = transformers.DeepseekV4ForCausalLM(transformers.DeepseekV4Config(**settings | changes))
    # The usual initial values would hide a lost norm or bias, and attention itself. bf16 holds these exactly.
    for name, value in model.requires_grad_(False).named_parameters():
        if "self_attn" in name or "lm_head" in name:
            noise = torch.randn_like(value)
            if name.endswith("weight"):
                noise = 1 + noise / 8 if value.dim() == 1 else noise * value.shape[1] ** -0.5
            value.copy_(noise.bfloat16())
    model.model.embed_tokens.weight.normal_()
    return model.eval().to(device)


def new_cache(model):
    return {CACHE: transformers.DynamicCache(config=model.config)}


def random_tokens(*shape, device="cpu"):
    return torch.randint(PAD + 1, VOCABULARY, shape).to(device)


def padded(rows, side):
    """The tokens and the mask of a batch."""
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD, padding_side=side)
    return tokens, (tokens != PAD).long()
