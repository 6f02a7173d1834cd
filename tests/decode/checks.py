"""Shared by the tests of generation."""

import contextlib
import functools

import jax
import numpy as np

from jgemma.api.model import Model
from tests import tiny


def ids(length, seed=0):
    return np.random.default_rng([seed, length]).integers(7, 400, length).tolist()


@functools.cache
def gemma2():
    """A model with no tokenizer. Tests that share it share its compiled programs."""
    return Model(tiny.decoder("gemma2"))


def assert_matches_uncached(model, prompt, completion):
    """At each step, the best log-probabilities equal those of one pass with no cache."""
    tokens = [*prompt, *completion.tokens]
    logits = np.asarray(model(np.array([tokens + [0] * (512 - len(tokens))])))[0]
    logprobs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    assert_same_logprobs(completion, logprobs[len(prompt) - 1 : len(tokens) - 1])


def assert_same_logprobs(completion, expected):
    assert len(completion.tokens) == len(expected) > 0
    chosen = expected[np.arange(len(expected)), completion.tokens]
    np.testing.assert_allclose(completion.logprobs, chosen, atol=1e-4, rtol=0)
    top = np.array([list(step) for step in completion.top_logprobs])
    found = np.array([list(step.values()) for step in completion.top_logprobs])
    np.testing.assert_allclose(found, np.take_along_axis(expected, top, 1), atol=1e-4, rtol=0)
    np.testing.assert_allclose(found, -np.sort(-expected)[:, : top.shape[1]], atol=1e-4, rtol=0)


@contextlib.contextmanager
def compiles():
    """A list that gains an entry for each program that is lowered."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
