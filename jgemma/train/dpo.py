"""Direct preference optimisation (Rafailov et al., 2023).

A pair is two documents of one row: the chosen reply in an odd segment, the rejected in the next.
The second goes on from the prompt in the first.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jgemma.modules import Decoder, Recompute
from jgemma.train.sft import token_scores


def pair_terms(
    decoder: Decoder, batch: Any, recompute: Recompute | None = None, *, beta: float, kind: str
) -> tuple[Float[Array, "B P"], Float[Array, "B P"], Array]:
    """Each pair's loss and margin, and whether it is there. `batch.values` is the reference's
    log-probability of each label."""
    gains = token_scores(decoder, batch, recompute, shared=True) - batch.values
    places = 2 * (batch.segments.shape[1] // 4) + 1  # A document has two tokens or more.

    def by_side(values: Array) -> Float[Array, "B P 2"]:
        sums = jax.vmap(lambda x, ids: jax.ops.segment_sum(x, ids, places))(values, batch.segments)
        return sums[:, 1:].reshape(len(values), -1, 2)

    sides, counts = by_side(gains), by_side((batch.labels >= 0).astype(jnp.float32))
    if kind != "sigmoid":
        sides /= jnp.maximum(counts, 1)
    margins, present = sides[..., 0] - sides[..., 1], counts[..., 0] > 0
    losses = (margins - 0.5 / beta) ** 2 if kind == "ipo" else -jax.nn.log_sigmoid(beta * margins)
    return losses * present, margins, present


def preference_loss(
    decoder: Decoder, batch: Any, recompute: Recompute | None = None, **options: Any
) -> Any:
    losses, _, present = pair_terms(decoder, batch, recompute, **options)
    return losses.sum(), present.sum()
