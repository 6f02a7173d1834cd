"""Adapters that start from the weights: PiSSA (Meng et al., 2024) and LoftQ (Li et al., 2023).

Neither changes the base, so each exports as a plain LoRA. PiSSA's adapters are twice the rank: the
second half cancels the first half's start, and is never trained.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jgemma import lora
from jgemma.errors import JGemmaError
from jgemma.formats import factors, names, opening
from jgemma.formats.source import Source
from jgemma.modules import Decoder
from jgemma.ops.quantized import dense


def started(decoder: Decoder, init: str | None, source: Source | None) -> Decoder:
    """The decoder with the values of its new adapters replaced, if `init` calls for that."""
    if init not in ("pissa", "loftq"):
        return decoder
    if init == "loftq":
        if source is None or not source.quantize:
            raise JGemmaError("LoftQ makes up for rounding, so load the model with quantize.")
        stored, config = opening.reopen(source)
        naming = names.Naming.of(stored.tensors, tied=config.tied_head)
    found = factors.extract(decoder)
    for name, linear, part in (x for x in lora.projections(decoder) if x[0] in found):
        held = dense(linear.weight.get_value())[..., linear.slots(part), :, :]
        matrix = held.reshape(linear.part_shape(part)).astype(jnp.float32)
        rank, alpha = found[name].rank, found[name].alpha
        if init == "loftq":
            matrix = jnp.asarray(stored.read(naming(f"{name}.weight")), jnp.float32) - matrix
        wanted = rank // 2 if init == "pissa" else rank
        if wanted > min(matrix.shape) or not matrix.any():
            raise JGemmaError(
                f"{init} finds no {wanted} directions in {name}. Choose another init."
            )
        a, b = jax.device_get(_principal(matrix * rank / alpha, wanted))
        if init == "pissa":
            a, b = np.vstack([a, a]), np.hstack([b, -b])
        found[name] = factors.Factors(a, b, alpha)
    return factors.attach(decoder, found)


@functools.partial(jax.jit, static_argnames="rank")
def _principal(matrix: Float[Array, "Out In"], rank: int) -> tuple[Array, Array]:
    """The nearest matrix of this rank, as two factors of equal size."""
    if matrix.shape[0] < matrix.shape[1]:
        a, b = _principal(matrix.T, rank)
        return b.T, a.T
    with jax.default_matmul_precision("highest"):
        squares, vectors = jnp.linalg.eigh(matrix.T @ matrix)
        roots, top = jnp.maximum(squares[-rank:], 1e-30) ** 0.25, vectors[:, -rank:]
        return (top * roots).T, matrix @ top / roots
