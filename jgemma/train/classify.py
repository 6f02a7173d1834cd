"""Classification and regression, from the last token of each document."""

from typing import Any

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jgemma.modules import Decoder, Recompute


def class_scores(
    decoder: Decoder, batch: Any, recompute: Recompute | None = None
) -> Float[Array, "B T C"]:
    assert decoder.classifier is not None
    return decoder.classifier(decoder(batch.tokens, batch.positions, batch.segments, recompute))


def document_ends(segments: Any) -> Any:
    following = jnp.pad(segments[:, 1:], [(0, 0), (0, 1)])
    return (segments > 0) & (segments != following)


def losses_of(scores: Array, targets: Array) -> Array:
    if scores.shape[-1] == 1:
        return jnp.square(scores[..., 0] - targets)
    return optax.softmax_cross_entropy_with_integer_labels(scores, targets.astype(jnp.int32))


def label_loss(decoder: Decoder, batch: Any, recompute: Recompute | None = None) -> Any:
    """`batch.values` holds the number of each token's document's class, or its target."""
    ends = document_ends(batch.segments)
    losses = losses_of(class_scores(decoder, batch, recompute), batch.values)
    return jnp.where(ends, losses, 0).sum(), ends.sum()
