"""Guessing the next few tokens, so that the model can check them all in one pass.

A draw depends only on the seed and the position. So a guess is kept exactly when the model would
have made it anyway, and a reply is the same whatever is guessed.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jgemma.attention.cache import KVCache
from jgemma.decode.sampling import Sampling, choose
from jgemma.modules import Decoder

MOST_GUESSES = 15
_LONGEST_MATCH = 4


def by_lookup(
    history: Int[Array, "B L"], position: Int[Array, " B"], count: int
) -> Int[Array, "B count"]:
    """What followed the longest, and then latest, earlier occurrence of the last few tokens."""
    index, at = jnp.arange(history.shape[1]), position[:, None]
    matching, length = index < at, jnp.zeros_like(history)
    for back in range(_LONGEST_MATCH):
        wanted = jnp.take_along_axis(history, at - back, axis=1, mode="clip")
        matching &= (jnp.roll(history, back, axis=1) == wanted) & (index >= back)
        length += matching
    found = jnp.where(length > 0, length * len(index) + index, 0).argmax(-1, keepdims=True)
    following = found + 1 + jnp.arange(count) % jnp.maximum(at - found, 1)
    return jnp.maximum(jnp.take_along_axis(history, following, axis=1, mode="clip"), 0)


def by_model(
    draft: Decoder,
    caches: tuple[KVCache, ...],
    token: Int[Array, " B"],
    positions: Int[Array, "B T"],
    sampling: Sampling,
    history: Int[Array, "B L"],
) -> tuple[Int[Array, "B T-1"], tuple[KVCache, ...]]:
    """A smaller model's tokens, from the same random draws. Its last step only fills its cache."""
    sampling = sampling._replace(logprobs=jnp.zeros_like(sampling.logprobs))

    def step(carry: tuple[Array, tuple[KVCache, ...]], at: Array) -> tuple[tuple, Array]:
        x = embed(draft, carry[0])
        hidden, caches = draft.extend(x[:, None], carry[0][:, None], at[:, None], at + 1, carry[1])
        guess = choose(draft.logits(hidden[:, 0]), sampling, history, at).token
        return (guess, caches), guess

    (_, caches), guesses = lax.scan(step, (token, caches), positions.T)
    return guesses[:-1].T, caches


def embed(decoder: Decoder, tokens: Array) -> Array:
    """Models that share a tokenizer may still pad their tables differently."""
    return decoder.embed(jnp.clip(tokens, 0, decoder.config.vocab_size - 1))
