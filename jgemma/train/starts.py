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
from jgemma.modules import Decoder, Linear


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
    for name, linear, part in lora.adapted_linears(decoder, init):
        matrix, (rank, alpha) = matrix_of(linear, part), (found[name].rank, found[name].alpha)
        if init == "loftq":
            matrix = jnp.asarray(stored.read(naming(f"{name}.weight")), jnp.float32) - matrix
        wanted = directions(rank // 2 if init == "pissa" else rank, matrix, name, init)
        a, b = jax.device_get(_principal(matrix * rank / alpha, wanted))
        found[name] = cancelled(a, b, alpha) if init == "pissa" else factors.Factors(a, b, alpha)
    return factors.attach(decoder, found)


def matrix_of(linear: Linear, part: str) -> Array:
    return linear.matrix(part).astype(jnp.float32)


def directions(wanted: int, matrix: Array, name: str, init: str) -> int:
    if wanted > min(matrix.shape) or not matrix.any():
        raise JGemmaError(f"{init} finds no {wanted} directions in {name}. Choose another init.")
    return wanted


def cancelled(a: np.ndarray, b: np.ndarray, alpha: float) -> factors.Factors:
    return factors.Factors(np.vstack([a, a]), np.hstack([b, -b]), alpha)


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
