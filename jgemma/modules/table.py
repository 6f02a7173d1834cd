"""The embedding and the head, whose rows may be split among devices."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jgemma import sharding
from jgemma.modules.weight import use
from jgemma.ops import loss
from jgemma.ops.matmul import einsum


def look_up(table: nnx.Variable, tokens: Int[Array, "*N"], dtype: DTypeLike) -> Array:
    if table.split[0] != "tensor" or sharding.size("tensor") == 1:
        # Uncast, so that the gradients of a token's many uses are summed in float32.
        return jnp.take(use(table, table.get_value().dtype, tokens), tokens, axis=0).astype(dtype)
    rows = use(table, table.get_value().dtype, tokens)
    local, owned = _own(tokens, len(rows))
    return sharding.total(jnp.where(owned[..., None], rows[local], 0).astype(dtype), "tensor")


def log_probs(
    table: nnx.Variable, hidden: Float[Array, "*N D"], labels: Int[Array, "*N"], **options: Any
) -> Float[Array, "*N"]:
    head = use(table, hidden.dtype, hidden)
    if table.split[0] != "tensor" or sharding.size("tensor") == 1:
        return loss.log_probs(hidden, head, labels, **options)
    # Any token of this part of the vocabulary gives the part's log-sum-exp, from its logit and
    # its log-probability among the part. Only those sums are exchanged.
    local, owned = _own(labels, len(head))
    among = loss.log_probs(hidden, head, jnp.where(labels < 0, -1, local), **options)
    logit = loss.softcapped(einsum("...d,...d->...", hidden, head[local]), options["softcap"])
    part = logit - among
    whole = jax.nn.logsumexp(jax.lax.all_gather(part, "tensor"), axis=0)
    return sharding.total(jnp.where(owned, among + (part - whole), 0), "tensor")


def _own(tokens: Array, rows: int) -> tuple[Array, Array]:
    """Each token's row on this device, or 0; and whether it is here."""
    local = tokens - sharding.index("tensor") * rows
    owned = (local >= 0) & (local < rows)
    return jnp.where(owned, local, 0), owned
