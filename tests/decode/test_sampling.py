import itertools

import jax
import numpy as np
import pytest
import torch
import transformers
from scipy import stats

from jgemma.decode.sampling import Sampling, choose, penalise, truncate

VOCAB = 5003


def sampling(rows, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    def each(value, dtype=np.float32):
        return np.broadcast_to(np.asarray(value, dtype), rows)

    key = np.random.default_rng(0).integers(2**32, size=(rows, 2), dtype=np.uint32)
    floats = each(top_p), each(min_p), each(1.0)
    return Sampling(key, each(temperature), each(top_k, np.int32), *floats, each(False, bool))


def in_transformers(logits, temperature, top_k, top_p, min_p):
    warpers = [
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or len(logits)),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    scores = transformers.LogitsProcessorList(warpers)(None, torch.tensor(logits[None]).double())
    return scores.softmax(-1)[0].numpy()


@pytest.mark.parametrize("spread", [1.0, 6.0])
def test_each_row_has_the_distribution_of_transformers(spread):
    top_ks = 0, 1, 50, 64, 65, 1000, 10**6
    rows = list(itertools.product((0.5, 1.5), top_ks, (0.0, 0.3, 0.9, 1.0), (0.0, 0.05, 1.0)))
    logits = np.random.default_rng(1).normal(0, spread, (len(rows), VOCAB)).astype(np.float32)
    settings = sampling(len(rows), *zip(*rows, strict=True))
    ours = np.asarray(jax.nn.softmax(jax.jit(truncate)(logits, settings, np.ones(len(rows), bool))))
    theirs = np.array([in_transformers(x, *row) for x, row in zip(logits, rows, strict=True)])
    np.testing.assert_allclose(ours, theirs, atol=1e-5, rtol=0)


def test_ties_at_the_floor_are_all_kept():
    logits = np.zeros((2, VOCAB), np.float32)
    kept = jax.jit(truncate)(logits, sampling(2, top_k=[3, 900]), np.ones(2, bool))
    assert np.isfinite(kept).all()


@pytest.mark.parametrize("row", [(1.0, 0, 1.0, 0.0), (0.8, 30, 0.9, 0.01)])
def test_draws_follow_the_distribution_over_seeds_and_over_positions(row):
    count, logits = 8000, np.random.default_rng(2).normal(0, 0.7, 101).astype(np.float32)
    expected = in_transformers(logits, *row)
    seeds = sampling(count, *row)
    one_seed = seeds._replace(key=seeds.key[:1].repeat(count, axis=0))
    history = np.zeros((count, 1), np.int32)
    for settings, positions in (
        (seeds, history[:, 0]),
        (one_seed, np.arange(count, dtype=np.int32)),
    ):
        choice = jax.jit(choose)(np.tile(logits, (count, 1)), settings, history, positions)
        counts = np.bincount(choice.token, minlength=101)
        assert not counts[expected == 0].any()
        assert stats.chisquare(counts[expected > 0], count * expected[expected > 0]).pvalue > 1e-3


def test_repetition_penalty_counts_only_the_past():
    logits = np.random.default_rng(3).normal(size=(1, 50)).astype(np.float32)
    history = np.array([[-1, 4, 9, 4, 30, 17, 22]], np.int32)
    ours = jax.jit(penalise)(logits, history, np.array([5]), np.array([1.7]))
    processor = transformers.RepetitionPenaltyLogitsProcessor(1.7)
    theirs = processor(torch.tensor(history[:, 1:6]).long(), torch.tensor(logits))
    np.testing.assert_allclose(ours, theirs, rtol=1e-6)
