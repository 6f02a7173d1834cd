"""The description that the decoder is built from."""

import dataclasses
from typing import Literal

from jgemma.config.rope import Rope

Activation = Literal["gelu", "silu"]


@dataclasses.dataclass(frozen=True)
class LayerConfig:
    heads: int
    kv_heads: int
    head_size: int
    mlp_size: int
    rope: Rope
    attention_scale: float
    window: int | None = None
    """How many keys a query sees, counting itself; None for all before it."""


@dataclasses.dataclass(frozen=True)
class Config:
    family: str
    """The `model_type` of config.json. It is for messages and file formats, never for maths."""
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerConfig, ...]
    context_length: int
    activation: Activation
    norm_epsilon: float
    tied_head: bool
    norm_offset: float = 0.0
    """Norms scale by this plus their weight."""
    post_norms: bool = False
    """Attention and the MLP are each followed by a norm, as well as preceded by one."""
    head_norms: bool = False
    """Each query and key head is normalised."""
    scale_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    attention_softcap: float | None = None
    logit_softcap: float | None = None
