"""Tiny random models of each family, built by transformers to be compared with."""

import copy

SIZES = {
    "vocab_size": 400,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 4096,
    "pad_token_id": 0,
    "eos_token_id": 1,
    "bos_token_id": 2,
}
SLIDING = {"sliding_window": 8, "query_pre_attn_scalar": 24}
GEMMA3 = SIZES | SLIDING
GEMMA3 |= {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
    "vision_use_head": False,
}
CONFIGS = {
    "gemma": SIZES | {"num_key_value_heads": 1},
    # Caps low enough to bite on a tiny model's logits.
    "gemma2": SIZES | SLIDING | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA3,
    "gemma3": {
        "text_config": GEMMA3,
        "vision_config": TOWER,
        "mm_tokens_per_image": 4,
        "image_token_index": 400,
    },
    "llama": SIZES | {"attention_bias": True, "mlp_bias": True},
}
FAMILIES = list(CONFIGS)


def config_json(family, **changes):
    """The contents of a config.json."""
    return copy.deepcopy({"model_type": family} | CONFIGS[family] | changes)


def reference(family, **changes):
    """A float32 transformers model whose every weight, norms and biases too, is random."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**config_json(family, **changes))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.normal_(1.0 if family == "llama" and "norm" in name else 0.0, 0.15)
    return model.eval()


def decoder(family, dtype="float32", **changes):
    """One of our decoders with random weights, for tests that need no reference."""
    from jgemma.config import parse_config
    from jgemma.modules.random import random_decoder

    return random_decoder(parse_config(config_json(family, **changes)), dtype, std=0.15)
