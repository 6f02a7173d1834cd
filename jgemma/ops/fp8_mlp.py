"""The gated MLP in fp8, as one operation.

Rounding an array to fp8 takes one pass to find its largest value and another to convert it. For
the MLP's wide arrays, the gate's kernels do all but one of those four passes as they go.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jgemma.ops import fp8
from jgemma.ops.matmul import einsum, times_weight
from jgemma.ops.quantized import FP8, Quantized, fp8_scale, largest, to_fp8

# An entry of the gate's gradient is a sum over one column of the weight, times one input of the
# gate. This many times the product of their largest values is past any that occurs; the rounding
# would saturate if one did.
_GRADIENT_BOUND = 16


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def gated_mlp(activation: str, x: Array, weights: tuple[Quantized, Quantized], lora: Any) -> Array:
    """`lora` is A `[2R, D]` and B `[2, F, R]` of gate and up, then A `[F, R]` and B `[D, R]`."""
    return _forward(activation, x, weights, lora)[0]


def _forward(activation: str, x: Array, weights: Any, lora: Any) -> tuple[Array, Any]:
    from jgemma.triton import glu

    a, b, next_a, next_b = lora = [array.astype(x.dtype) for array in lora]
    low = einsum("ni,ri->nr", x, a).reshape(len(x), 2, -1)
    wide = times_weight(x, weights[0])
    hidden, next_low, peaks = glu.forward(wide, low, b, next_a, activation, peaks=True)
    y = times_weight(to_fp8(hidden, FP8, peaks[1]), weights[1], (next_low, next_b))
    return y[:, 0], (x, weights, lora, wide, low, next_low, peaks[0])


def _backward(activation: str, saved: Any, dy: Array) -> tuple[Any, ...]:
    from jgemma.triton import glu

    x, weights, (a, b, next_a, next_b), wide, low, next_low, widest = saved
    d_next_low = einsum("no,or->nr", dy, next_b)
    d_next_b = einsum("no,nr->or", dy, next_low, jnp.float32)
    steepest = largest(dy)
    d_hidden = times_weight(to_fp8(dy, fp8.GRADIENT, steepest), weights[1], backward=True)
    heaviest = weights[1].scales.reshape(()) * float(jnp.finfo(FP8).max)
    scale = fp8_scale(_GRADIENT_BOUND * steepest * heaviest * widest, fp8.GRADIENT)
    codes, d_low, d_b, d_next_a = glu.backward(
        wide, low, b, next_a, d_hidden, d_next_low, activation, scale
    )
    d_low = d_low.reshape(len(x), -1)
    d_lora = einsum("nr,ni->ri", d_low, x, jnp.float32), d_b, d_next_a, d_next_b
    codes, d_lora = jax.lax.optimization_barrier((codes, d_lora))  # Now, not last.
    d_wide = Quantized(codes, scale, "fp8", x.dtype)
    return times_weight(d_wide, weights[0], (d_low, a), backward=True), None, d_lora


gated_mlp.defvjp(_forward, _backward)
