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
PER_LAYER = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 400}
ALTERNATING = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
SHARING = SIZES | ALTERNATING | PER_LAYER | {"sliding_window": 8, "num_kv_shared_layers": 2}
GEMMA4 = SIZES | {"sliding_window": 8, "global_head_dim": 32, "final_logit_softcapping": 3.0}
LARGE_GEMMA4 = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
LARGE_GEMMA4["layer_types"] = ["sliding_attention", "full_attention"]
EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2}
CONFIGS = {
    "gemma3n_text": SHARING
    | {
        "intermediate_size": [80, 64, 80, 80],
        "activation_sparsity_pattern": [0.8, 0.0, 0.0, 0.0],
        "laurel_rank": 4,
        "vocab_size_per_layer_input": 390,
    },
    "gemma4_text": GEMMA4 | SHARING | {"use_double_wide_mlp": True},
    "gemma4_text-experts": LARGE_GEMMA4
    | EXPERTS
    | {"moe_intermediate_size": 24, "hidden_size_per_layer_input": 0},
    "gemma4_unified_text": LARGE_GEMMA4,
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
    return copy.deepcopy({"model_type": family.partition("-")[0]} | CONFIGS[family] | changes)


def reference(family, **changes):
    """A float32 transformers model whose every weight, norms and biases too, is random."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**config_json(family, **changes))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        plain_norms = family.startswith(("llama", "gemma3n", "gemma4"))
        for name, weight in model.state_dict().items():
            is_gain = plain_norms and any(word in name for word in ("norm", "scal"))
            weight.normal_(float(is_gain), 0.15)
    return model.eval()


def decoder(family, dtype="float32", **changes):
    """One of our decoders with random weights, for tests that need no reference."""
    from jgemma.config import parse_config
    from jgemma.modules.random import random_decoder

    return random_decoder(parse_config(config_json(family, **changes)), dtype, std=0.15)
