import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgemma.attention import causal_spans
from jgemma.attention.cache import REWIND, KVCache, PackedCache, _attend_in_place, capacity_for
from tests import tiny
from tests.ops.cases import as_heads

LENGTH = 400
OPTIONS = {"scale": 0.3, "softcap": 2.0}


def heads(seed):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=(LENGTH, count, 16)).astype(np.float32) for count in (4, 2, 2)]


def by_definition(q, k, v, window):
    k, v = (x.repeat(2, axis=1) for x in (k, v))
    scores = 2.0 * np.tanh(np.einsum("thd,shd->hts", q, k) * 0.3 / 2.0)
    age = np.subtract.outer(np.arange(LENGTH), np.arange(LENGTH))
    weights = np.exp(scores) * ((age >= 0) & (age < (window or LENGTH)))
    return np.einsum("hts,shd->thd", weights / weights.sum(-1, keepdims=True), v)


def empty(sliding):
    layer = tiny.decoder("gemma2").config.layers[0 if sliding else 1]
    return KVCache.empty(layer, 3, 512, jnp.float32), layer.window


@jax.jit
def extend(cache, qkv, spans):
    return cache.attend(as_heads(*qkv), spans, **OPTIONS)


def test_capacity():
    assert [capacity_for(window, 4096) for window in (8, 512, 4096, None)] == [128, 640, 4096, 4096]


@pytest.mark.parametrize("sliding", [True, False])
def test_slots_at_different_positions_with_drafts_taken_back(sliding):
    cache, window = empty(sliding)
    sequences = [heads(seed) for seed in range(3)]
    expected = [by_definition(*each, window) for each in sequences]
    for step in range(7):
        positions = np.arange(REWIND) + step * np.array([[50], [7], [0]])
        positions[2] = -1
        qkv = [
            np.stack([s[part][at] for s, at in zip(sequences, positions, strict=True)])
            for part in range(3)
        ]
        # Tokens past those that will be kept are wrong, as in a rejected draft.
        qkv[1][0, 50:] = qkv[1][1, 7:] = 9
        spans = causal_spans(positions, window=window)
        out, cache = extend(cache, qkv, spans)
        for slot, kept in enumerate((50, 7)):
            np.testing.assert_allclose(
                out[slot, :kept], expected[slot][positions[slot, :kept]], atol=1e-5
            )
        assert not np.any(out[2]) and not np.any(cache.keys[2])
    in_one_block = _attend_in_place(qkv[0], cache, spans, block=cache.capacity, **OPTIONS)
    np.testing.assert_allclose(in_one_block, out, atol=1e-5)


@pytest.mark.parametrize("sliding", [True, False])
def test_packed_chunks_longer_than_the_ring(sliding):
    cache, window = empty(sliding)
    sequences = [heads(seed) for seed in range(3)]
    expected = [by_definition(*each, window) for each in sequences]
    for pieces in ([(1, 0, 5), (0, 0, 190)], [(0, 190, 380), (2, 0, 3)], [(2, 3, 150), (1, 0, 9)]):
        rows = [(slot, at, end) for slot, start, end in pieces for at in range(start, end)]
        slots, positions, ends = np.array(rows + [(0, -1, 0)] * (200 - len(rows)), np.int32).T
        qkv = [np.array(part)[slots, positions, None] for part in zip(*sequences, strict=True)]
        spans = causal_spans(positions[:, None], window=window)
        out, view = extend(PackedCache(cache, slots, positions, ends), qkv, spans)
        cache, real = view.cache, positions >= 0
        np.testing.assert_allclose(
            out[real, 0], np.array(expected)[slots, positions][real], atol=1e-5
        )
    keys, _ = cache.read(jnp.int32(0), jnp.arange(380 - 128, 380))
    np.testing.assert_array_equal(keys, sequences[0][1][380 - 128 : 380])
