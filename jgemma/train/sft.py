"""Supervised fine-tuning: predict each scored token."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jgemma.modules import Decoder, Recompute


def next_token_loss(
    model: Any, batch: Any, recompute: Recompute | None = None
) -> tuple[Array, Array]:
    """The summed loss of a `jgemma.data.Batch`, and the number of tokens that it scores.

    `model` is a `Model` or its decoder.
    """
    scores = token_scores(getattr(model, "decoder", model), batch, recompute, only_summed=True)
    return -scores.sum(), jnp.sum(batch.labels >= 0)


def token_scores(
    decoder: Decoder,
    batch: Any,
    recompute: Recompute | None = None,
    *,
    shared: bool = False,
    only_summed: bool = False,
) -> Array:
    """The log-probability of each label, and zero where there is none."""
    seen = batch.embeddings
    if batch.images is not None:
        seen = decoder.vision_tower.embeddings(batch.images, decoder.mesh)
    hidden = decoder(batch.tokens, batch.positions, batch.segments, recompute, seen, shared)
    return decoder.log_probs(
        hidden, batch.labels, recompute.logit_rows if recompute else None, only_summed
    )
