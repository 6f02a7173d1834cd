"""Guessing the next few tokens, so that the model can check them all in one pass.

A draw depends only on the seed and the position. So a guess is kept exactly when the model would
have made it anyway, and a reply is the same whatever is guessed.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jgemma.attention.cache import KVCache
from jgemma.config import Config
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


def by_drafter(
    draft: Decoder,
    target: Decoder,
    caches: tuple[KVCache, ...],
    last: tuple[Int[Array, " B"], Float[Array, "B D"]],
    positions: Int[Array, "B T"],
    sampling: Sampling,
    history: Int[Array, "B L"],
) -> Int[Array, "B T-1"]:
    """From the target's caches, and its `last` token with the hidden state that chose it."""
    sampling = sampling._replace(logprobs=jnp.zeros_like(sampling.logprobs))
    lent = [caches[index] for index in lenders(target.config)]

    def step(last: tuple[Array, Array], at: Array) -> tuple[tuple[Array, Array], Array]:
        logits, hidden = drafted(draft, embed(target, last[0]), last[1], positions[:, 0], lent)
        guess = choose(logits, sampling, history, at).token
        return (guess, hidden), guess

    return lax.scan(step, last, positions.T[:-1])[1].T


def drafted(
    draft: Decoder, embedded: Array, hidden: Array, position: Array, caches: Sequence[KVCache]
) -> tuple[Float[Array, "B V"], Float[Array, "B D"]]:
    """A drafter's logits, and its guess at the target's next hidden state."""
    assert draft.drafter is not None
    x, at = draft.drafter.into(jnp.concatenate([embedded, hidden], -1)), position[:, None]
    own = draft.extend(x, at, at, at + 1, caches)[0][:, 0]
    return draft.logits(own), draft.drafter.back(own)[:, 0]


def lenders(config: Config) -> list[int]:
    """The last sliding layer with a cache, and the last global one."""
    last = {not layer.window: index for index, layer in enumerate(config.cached_layers)}
    return [index for _, index in sorted(last.items())]


def embed(decoder: Decoder, tokens: Array) -> Array:
    """Models that share a tokenizer may still pad their tables differently."""
    return decoder.embed(jnp.clip(tokens, 0, decoder.config.vocab_size - 1))
