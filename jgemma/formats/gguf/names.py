"""Where each tensor of a Hugging Face checkpoint lies in a GGUF, and how it differs there."""

import re
from typing import NamedTuple

import numpy as np

from jgemma.config import Config

_STEMS = {
    "embed_tokens": "token_embd",
    "lm_head": "output",
    "norm": "output_norm",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "altup_projections": "altup_proj",
    "altup_unembed_projections": "altup_unembd_proj",
    "altup.correction_coefs": "altup_correct_coef",
    "altup.correct_output_scale": "altup_correct_scale",
    "altup.prediction_coefs": "altup_predict_coef",
    "altup.modality_router": "altup_router",
    "altup.router_norm": "altup_router_norm",
    "laurel.linear_left": "laurel_l",
    "laurel.linear_right": "laurel_r",
    "laurel.post_laurel_norm": "laurel_post_norm",
    "layer_scalar": "layer_output_scale",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps",
    "experts.down_proj": "ffn_down_exps",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    **{f"post_feedforward_layernorm_{n}": f"post_ffw_norm_{n}" for n in (1, 2)},
}
_NAME = re.compile(r"(?:layers\.(\d+)\.)?(.*?)(?:\.(\d+))?(\.weight|\.bias)?")


class Place(NamedTuple):
    name: str
    in_stack: int | None
    """Its place in a stack of matrices, if it is in one."""
    shift: float
    """What is added to it: a GGUF's norms hold their whole scale."""
    head_size: int
    """If not 0, RoPE's pairs are neighbours within heads of this size, and not half apart."""

    def rows_there(self, rows: np.ndarray) -> np.ndarray:
        """For rows of the Hugging Face tensor, those of the GGUF's."""
        if not self.head_size:
            return rows
        within, half = rows % self.head_size, self.head_size // 2
        return rows - within + within % half * 2 + within // half


def place_of(name: str, config: Config) -> Place:
    """`name` is as `jgemma.formats.names.weights` gives it."""
    layer, module, index, suffix = _NAME.fullmatch(name).groups()  # type: ignore[union-attr]
    stem = _STEMS[module]
    if stem == "post_attention_norm" and not config.post_norms:
        stem = "ffn_norm"
    is_paired = config.family == "llama" and stem in ("attn_q", "attn_k")
    return Place(
        (f"blk.{layer}." if layer else "") + stem + ("" if "." in stem else suffix or ".weight"),
        int(index) if index else None,
        config.norm_offset * ("norm" in module),
        config.layers[int(layer)].head_size if is_paired else 0,
    )
