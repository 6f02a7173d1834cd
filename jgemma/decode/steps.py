"""What runs on the device: pure functions from one state of the slots to the next.

A prompt's last token is not prefilled. It is the first input of `advance`, so the head and the
sampler are compiled into that program alone.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jgemma.attention.cache import KVCache, PackedCache
from jgemma.decode.sampling import Choice, Sampling, choose
from jgemma.modules import Decoder

MOST_STEPS = 16
# The host looks for every stop token; the device stops a slot at once on the first few.
STOP_IDS = 8


class Cursors(NamedTuple):
    """Where each slot stands, and how it goes on."""

    token: Int[Array, " slots"]
    """The next input, which the caches do not hold yet; -1 if it is only an embedding."""
    position: Int[Array, " slots"]
    remaining: Int[Array, " slots"]
    """How many more tokens the slot may make. At 0 it is done."""
    stop_ids: Int[Array, "slots stops"]
    sampling: Sampling


class State(NamedTuple):
    caches: tuple[KVCache, ...]
    history: Int[Array, "slots length"]
    """The token at each cached position."""
    inputs: Float[Array, "slots D"]
    """The embedding of each cursor's token."""
    cursors: Cursors


class Chunk(NamedTuple):
    """Pieces of prompts, end to end. Position -1 is padding."""

    tokens: Int[Array, " T"]
    positions: Int[Array, " T"]
    slots: Int[Array, " T"]
    ends: Int[Array, " T"]
    """Where each token's piece ends in its prompt."""
    lengths: Int[Array, " T"]
    """The length of each token's whole prompt, on which some kinds of RoPE depend."""


def empty(decoder: Decoder, cursors: Cursors, *, length: int) -> State:
    config, slots = decoder.config, len(cursors.token)
    return State(
        tuple(KVCache.empty(layer, slots, length, decoder.dtype) for layer in config.layers),
        jnp.zeros((slots, length), jnp.int32),
        jnp.zeros((slots, config.hidden_size), decoder.dtype),
        cursors,
    )


def prefill(
    decoder: Decoder, state: State, chunk: Chunk, embeddings: Float[Array, "T D"] | None
) -> State:
    """Add a chunk to the caches."""
    x = _embed(decoder, chunk.tokens, embeddings)
    views = [PackedCache(cache, chunk.slots, chunk.ends) for cache in state.caches]
    _, filled = decoder.extend(x[:, None], chunk.positions[:, None], chunk.lengths, views)
    history = _record(state.history, chunk.slots, chunk.positions, chunk.tokens)
    return state._replace(caches=tuple(view.cache for view in filled), history=history)


def fork(decoder: Decoder, state: State, source: Int[Array, ""], target: Int[Array, ""]) -> State:
    """Copy what one slot holds to another."""
    caches, history = jax.tree.map(
        lambda x: lax.dynamic_update_index_in_dim(x, x[source], target, 0),
        (state.caches, state.history),
    )
    return state._replace(caches=caches, history=history)


def start(
    decoder: Decoder, state: State, cursors: Cursors, embeddings: Float[Array, "slots D"] | None
) -> State:
    """Set going each slot whose new cursor has tokens to make."""
    starts = cursors.remaining > 0
    inputs, cursors = jax.tree.map(
        lambda new, old: jnp.where(starts.reshape(-1, *[1] * (new.ndim - 1)), new, old),
        (_embed(decoder, cursors.token, embeddings), cursors),
        (state.inputs, state.cursors),
    )
    return state._replace(inputs=inputs, cursors=cursors)


def advance(
    decoder: Decoder, state: State, wanted: Bool[Array, " slots"], steps: Int[Array, ""]
) -> tuple[State, Choice]:
    """Make up to `steps` tokens in each wanted slot: `[MOST_STEPS, slots]`, and -1 for none."""

    def unfinished(carry: tuple[Array, State, Choice]) -> Array:
        step, state, _ = carry
        return (step < steps) & state.cursors.remaining.any()

    def one_step(carry: tuple[Array, State, Choice]) -> tuple[Array, State, Choice]:
        step, state, made = carry
        state, choice = _step(decoder, state)
        return step + 1, state, jax.tree.map(lambda x, new: x.at[step].set(new), made, choice)

    cursors = state.cursors._replace(remaining=state.cursors.remaining * wanted)
    nothing = Choice.bare(jnp.full((MOST_STEPS, len(wanted)), -1, jnp.int32))
    carry = jnp.int32(0), state._replace(cursors=cursors), nothing
    return lax.while_loop(unfinished, one_step, carry)[1:]


def _step(decoder: Decoder, state: State) -> tuple[State, Choice]:
    cursors = state.cursors
    live = cursors.remaining > 0
    positions = jnp.where(live, cursors.position, -1)
    hidden, caches = decoder.extend(
        state.inputs[:, None], positions[:, None], positions + 1, state.caches
    )
    history = _record(state.history, jnp.arange(len(live)), positions, cursors.token)
    choice = choose(decoder.logits(hidden[:, 0]), cursors.sampling, history, positions)
    goes_on = live & (choice.token[:, None] != cursors.stop_ids).all(-1)
    cursors = cursors._replace(
        token=choice.token,
        position=positions + 1,
        remaining=jnp.where(goes_on, cursors.remaining - 1, 0),
    )
    state = State(caches, history, decoder.embed(choice.token), cursors)
    return state, choice._replace(token=jnp.where(live, choice.token, -1))


def _embed(decoder: Decoder, tokens: Array, embeddings: Array | None) -> Array:
    x = decoder.embed(jnp.maximum(tokens, 0))
    return (
        x if embeddings is None else jnp.where(tokens[:, None] < 0, embeddings, x).astype(x.dtype)
    )


def _record(history: Array, slots: Array, positions: Array, tokens: Array) -> Array:
    at = slots, jnp.where(positions < 0, history.shape[1], positions)
    return history.at[at].set(tokens, mode="drop")
