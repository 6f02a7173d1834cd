"""Supervised fine-tuning: predict each scored token."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jgemma.modules.recompute import Recompute, on_device
from jgemma.ops.loss import log_probs


def next_token_loss(
    model: Any, batch: Any, recompute: Recompute | None = None
) -> tuple[Array, Array]:
    """The summed loss of a `jgemma.data.Batch`, and the number of tokens that it scores.

    `model` is a `Model` or its decoder.
    """
    decoder = getattr(model, "decoder", model)
    hidden = decoder(batch.tokens, batch.positions, batch.segments, recompute)
    scores = log_probs(
        hidden,
        on_device(decoder.head, hidden),
        batch.labels,
        softcap=decoder.config.logit_softcap,
        chunk=recompute.logit_rows if recompute else None,
        allow_fp8=decoder.quantization == "fp8",
    )
    return -scores.sum(), jnp.sum(batch.labels >= 0)
