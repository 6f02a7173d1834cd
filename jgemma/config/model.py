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
    borrows: int | None = None
    """The layer whose keys and values this one reads. Such layers come after all the others.

    In a drafter, 0 is the other model's last sliding layer and 1 its last global one.
    """
    lends: bool = False
    two_way_images: bool = False
    """The tokens of an image see all of that image."""
    keys_are_values: bool = False
    """Values come from the keys' projection."""
    sparsity_cutoff: float | None = None
    """The MLP's gate keeps only what is this many standard deviations above its mean."""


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
    value_norm: bool = False
    """Each value head is normalised, with no weight."""
    layer_scalars: bool = False
    """Each block ends by scaling the stream."""
    per_layer_size: int = 0
    """That of the embedding that each token brings to each layer."""
    per_layer_vocab_size: int = 0
    streams: int = 1
    """More than one is AltUp."""
    laurel_rank: int = 0
    experts: int = 0
    active_experts: int = 0
    expert_size: int = 0
    backbone_size: int = 0
    """For a drafter, the hidden size of the model whose cache it reads."""
    clusters: int = 0
    active_clusters: int = 0

    @property
    def cached_layers(self) -> tuple[LayerConfig, ...]:
        """The first layers, which have keys and values of their own."""
        return tuple(layer for layer in self.layers if layer.borrows is None)
