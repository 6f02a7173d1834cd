"""The embedding and the head, whose rows may be split among devices."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.experimental import compute_on
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jgemma import sharding
from jgemma.modules.adapter import Adaptable
from jgemma.modules.weight import use
from jgemma.ops import loss
from jgemma.ops.matmul import einsum


class TableAdapters(Adaptable):
    """As in PEFT, the embedding's adapter takes a token and gives a row. Tied tables have two."""

    def __init__(self, vocabulary: int, size: int):
        super().__init__({"embed_tokens": (size, vocabulary), "lm_head": (vocabulary, size)})

    def embedded(self, x: Float[Array, "*N D"], tokens: Int[Array, "*N"]) -> Array:
        if "embed_tokens" not in self.adapters:
            return x
        a, b = self.adapters["embed_tokens"].halves
        return (x + einsum("...r,dr->...d", a.T[tokens], b)).astype(x.dtype)

    def for_head(self, hidden: Float[Array, "*N D"]) -> Any:
        """The two sides of a product that adds to the logits, or None."""
        if "lm_head" not in self.adapters:
            return None
        a, b = (half.astype(hidden.dtype) for half in self.adapters["lm_head"].halves)
        return einsum("...d,rd->...r", hidden, a), b


def look_up_on_host(table: Array, tokens: Int[Array, "*N"]) -> Array:
    """Only the rows travel to the device."""
    # JAX 0.10 has this function under the first name.
    elsewhere: Any = getattr(compute_on, "compute_on2", compute_on.compute_on)
    rows = jax.lax.GatherDimensionNumbers((tokens.ndim,), (0,), (0,))
    take = elsewhere(
        lambda table, at: jax.lax.gather(
            table, at, rows, (1, table.shape[1]), mode="promise_in_bounds"
        ),
        compute_type="device_host",
        out_memory_spaces=jax.memory.Space.Device,
    )
    return take(table, jax.device_put(tokens[..., None], jax.memory.Space.Host))


def look_up(table: nnx.Variable, tokens: Int[Array, "*N"], dtype: DTypeLike) -> Array:
    if table.split[0] != "tensor" or sharding.size("tensor") == 1:
        # Uncast, so that the gradients of a token's many uses are summed in float32.
        return jnp.take(use(table, table.get_value().dtype, tokens), tokens, axis=0).astype(dtype)
    rows = use(table, table.get_value().dtype, tokens)
    local, owned = _own(tokens, len(rows))
    return sharding.total(jnp.where(owned[..., None], rows[local], 0).astype(dtype), "tensor")


def log_probs(
    table: nnx.Variable,
    hidden: Float[Array, "*N D"],
    labels: Int[Array, "*N"],
    low: Any,
    up: Any,
    **options: Any,
) -> Float[Array, "*N"]:
    """`low @ up.T` adds to the logits, as more columns of the same product."""
    head = use(table, hidden.dtype, hidden)
    if up is not None:
        first = sharding.index("tensor") * len(head) if table.split[0] == "tensor" else 0
        head = jnp.concatenate([head, jax.lax.dynamic_slice_in_dim(up, first, len(head))], axis=1)
        hidden = jnp.concatenate([hidden, low], axis=-1)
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
