"""Each family is a function from its config.json to a `Config`.

Published configs leave out fields that equal transformers' defaults, so those are kept here.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jgemma.config.fields import Fields
from jgemma.config.model import Activation, Config, LayerConfig
from jgemma.config.rope import parse_rope

MAX_LAYERS = 1024

_SLIDING, _FULL = "sliding_attention", "full_attention"
_GEMMA_ACTIVATIONS: dict[str, Activation] = {
    "gelu_pytorch_tanh": "gelu",
    "gelu": "gelu",  # The first Gemma configs say this, and mean the tanh form.
}
_LLAMA_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu",
}
# Fields that would change the maths, and the value at which they do not.
_INERT = {
    "use_bidirectional_attention": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "attention_dropout": 0,
}

_LLAMA = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
}
_GEMMA = _LLAMA | {
    "vocab_size": 256000,
    "hidden_size": 3072,
    "intermediate_size": 24576,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "hidden_act": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
}
_GEMMA2 = _GEMMA | {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "attn_logit_softcapping": 50,
    "final_logit_softcapping": 30,
}
_GEMMA3 = _GEMMA2 | {
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "rope_theta": 1000000,
    "rope_local_base_freq": 10000,
    "sliding_window_pattern": 6,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
}


def parse_config(values: Mapping[str, Any]) -> Config:
    """The `Config` for the contents of a config.json."""
    return Fields(values).one_of("model_type", _FAMILIES)(values)


def _llama(values: Mapping[str, Any]) -> Config:
    fields = Fields(values, _LLAMA)
    config = _decoder(fields, fields.one_of("hidden_act", _LLAMA_ACTIVATIONS))
    return dataclasses.replace(config, mlp_bias=bool(fields.get("mlp_bias")))


def _gemma(values: Mapping[str, Any]) -> Config:
    fields = Fields(values, _GEMMA)
    config = _decoder(fields, fields.one_of("hidden_act", _GEMMA_ACTIVATIONS))
    return dataclasses.replace(config, norm_offset=1.0, scale_embeddings=True)


def _gemma2(values: Mapping[str, Any]) -> Config:
    fields = Fields(values, _GEMMA2)
    return _sliding_gemma(fields, period=2, local_rope=_rope_values(fields))


def _gemma3_text(values: Mapping[str, Any]) -> Config:
    fields = Fields(values, _GEMMA3)
    if fields.get("attn_logit_softcapping") is not None:
        raise fields.refuse("attn_logit_softcapping", "Gemma 3 has no attention cap")
    local = {"rope_theta": fields.get("rope_local_base_freq")}
    local |= (fields.get("rope_parameters") or {}).get(_SLIDING) or {}
    config = _sliding_gemma(fields, fields.count("sliding_window_pattern"), local)
    return dataclasses.replace(config, head_norms=True)


def _gemma3(values: Mapping[str, Any]) -> Config:
    """The text model of a multimodal checkpoint."""
    config = _gemma3_text({**(values.get("text_config") or {}), "model_type": "gemma3"})
    tied = config.tied_head and values.get("tie_word_embeddings") is not False
    return dataclasses.replace(config, tied_head=tied)


def _sliding_gemma(fields: Fields, period: int, local_rope: Mapping[str, Any]) -> Config:
    """Gemma 2 and later: four norms a block, and one global layer in every `period`."""
    config = _decoder(fields, fields.one_of("hidden_activation", _GEMMA_ACTIVATIONS))
    depth = len(config.layers)
    scale = fields.number("query_pre_attn_scalar") ** -0.5
    full = dataclasses.replace(config.layers[0], attention_scale=scale)
    kinds = fields.get("layer_types") or [
        _SLIDING if (index + 1) % period else _FULL for index in range(depth)
    ]
    if len(kinds) != depth or any(kind not in (_SLIDING, _FULL) for kind in kinds):
        raise fields.refuse("layer_types", f"each of {depth} layers must be {_SLIDING} or {_FULL}")
    sliding = dataclasses.replace(
        full,
        window=fields.count("sliding_window") if _SLIDING in kinds else None,
        rope=parse_rope(local_rope, full.head_size, fields.count("max_position_embeddings")),
    )
    return dataclasses.replace(
        config,
        layers=tuple(sliding if kind == _SLIDING else full for kind in kinds),
        norm_offset=1.0,
        scale_embeddings=True,
        post_norms=True,
        attention_softcap=fields.optional_number("attn_logit_softcapping"),
        logit_softcap=fields.optional_number("final_logit_softcapping"),
    )


def _rope_values(fields: Fields) -> dict[str, Any]:
    """The RoPE settings of global layers, from the spellings of transformers 4 and 5."""
    new = Fields(fields.get("rope_parameters") or {}, place="rope_parameters ").values
    old = Fields(fields.get("rope_scaling") or {}, place="rope_scaling ").values
    if _FULL in new or _SLIDING in new:
        new = new.get(_FULL) or {}
    values = {"rope_theta": fields.get("rope_theta"), **new, **old}
    if "type" in old:
        values["rope_type"] = old.get("rope_type", old["type"])
    if original := fields.get("original_max_position_embeddings"):
        values["original_max_position_embeddings"] = original
    return values


def _decoder(fields: Fields, activation: Activation) -> Config:
    """What every family shares: identical layers of global attention."""
    for name, inert in _INERT.items():
        if fields.get(name) not in (None, inert):
            raise fields.refuse(name, f"jgemma supports only {str(inert).lower()}")
    hidden_size, heads = fields.count("hidden_size"), fields.count("num_attention_heads")
    kv_heads = fields.count("num_key_value_heads", heads)
    head_size = fields.count("head_dim", hidden_size // heads)
    if heads % kv_heads:
        raise fields.refuse("num_key_value_heads", f"it must divide the {heads} attention heads")
    if head_size % 2:
        raise fields.refuse("head_dim", "RoPE needs an even head size")
    if (depth := fields.count("num_hidden_layers")) > MAX_LAYERS:
        raise fields.refuse("num_hidden_layers", f"the limit is {MAX_LAYERS}")
    context_length = fields.count("max_position_embeddings")
    rope = parse_rope(_rope_values(fields), head_size, context_length)
    mlp_size = fields.count("intermediate_size")
    return Config(
        family=fields.get("model_type"),
        vocab_size=fields.count("vocab_size"),
        hidden_size=hidden_size,
        layers=(LayerConfig(heads, kv_heads, head_size, mlp_size, rope, head_size**-0.5),) * depth,
        context_length=max(context_length, rope.reach),
        activation=activation,
        norm_epsilon=fields.number("rms_norm_eps"),
        tied_head=bool(fields.get("tie_word_embeddings")),
        attention_bias=bool(fields.get("attention_bias")),
    )


_FAMILIES: dict[str, Callable[[Mapping[str, Any]], Config]] = {
    "gemma": _gemma,
    "gemma2": _gemma2,
    "gemma3_text": _gemma3_text,
    "gemma3": _gemma3,
    "llama": _llama,
}
