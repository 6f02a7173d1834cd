"""The kernels of decoding, against float32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgemma.attention import attend, causal_spans
from jgemma.attention.cache import KVCache
from jgemma.ops.matmul import times_weight
from jgemma.ops.quantized import FP8, dense, quantize
from tests.ops.cases import draw
from tests.triton.interpreter import compiled_for, interpreted, pretend_card  # noqa: F401


def matvec(rows, height, width, kind):
    x, weight = draw(rows, width), quantize(draw(2, height, width, scale=0.02), kind)
    want = np.einsum("ni,soi->nso", np.float32(x), np.float32(dense(weight)))
    return times_weight, (x, weight), want


def cached(lengths, queries, heads, size, window, softcap, dtype=jnp.bfloat16):
    """Slots that hold these `lengths` take `queries` more tokens. A length of -1 is idle."""
    capacity, longest, slots = 256, max(lengths) + queries, np.arange(len(lengths))[:, None]
    q = draw(len(lengths), queries, heads, size)
    k, v = (draw(len(lengths), longest, 2, size, scale=s).astype(dtype) for s in (1, 2))
    held, index = np.array(lengths)[:, None], np.arange(longest)
    stale = jnp.full((len(lengths), 2, capacity, size), 9, dtype)
    past = np.where((index < held) & (index >= held - capacity), index, -1)
    cache = KVCache(stale, stale, window).write(slots, past, k, v)
    positions = np.where(held < 0, -1, held + np.arange(queries))
    spans, options = causal_spans(positions, window=window), {"scale": 0.1, "softcap": softcap}
    want = attend(*(x.astype(jnp.float32) for x in (q, k, v)), spans, **options)
    new = (x[slots, positions].astype(q.dtype) for x in (k, v))
    run = functools.partial(KVCache.attend, **options)
    return lambda *inputs: run(*inputs)[0], (cache, q, *new, spans), want


KINDS = ("nf4", "int8", "fp8")
SMALL = [
    *((matvec, rows, 9, 192, kind) for rows in (1, 5) for kind in KINDS),
    (cached, [0, -1, 77, 255], 1, 4, 64, None, None),
    (cached, [3, 700], 4, 6, 256, 190, 5.0),
    (cached, [300], 1, 2, 128, 100, None, FP8),
]
REAL = [
    *((matvec, rows, 1152, 9216, kind) for rows in (1, 64) for kind in KINDS),
    (cached, [*range(0, 640, 5)], 1, 8, 256, 190, 50.0),
    (cached, [5, 900], 16, 8, 256, 190, None),
]


def name(case):
    return "-".join(str(getattr(x, "__name__", x))[:12] for x in case)


def check(case):
    function, inputs, want = case[0](*case[1:])
    got = np.float32(jax.jit(function)(*inputs))
    assert np.linalg.norm(got - want) < 1e-2 * np.linalg.norm(want)


@pytest.mark.parametrize("case", SMALL, ids=name)
def test_in_the_interpreter(case, interpreted):  # noqa: F811
    check(case)


@pytest.mark.gpu
@pytest.mark.parametrize("case", SMALL + REAL, ids=name)
def test_on_a_gpu(case):
    check(case)


@pytest.mark.parametrize("capability", [89, 90])
@pytest.mark.parametrize("case", REAL + SMALL[-1:], ids=name)
def test_compiles_and_fits_shared_memory(case, capability, compiled_for):  # noqa: F811
    function, inputs, _ = case[0](*case[1:])
    assert len(compiled_for(capability)(function, *inputs)) == 1
