"""What runs on the device: pure functions from one state of the slots to the next.

A prompt's last token is not prefilled. It is the first input of `advance`, so the head and the
sampler are compiled into that program alone.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jgemma import lora, sharding
from jgemma.attention.cache import KVCache, PackedCache
from jgemma.config import LayerConfig
from jgemma.decode import drafting
from jgemma.decode.sampling import Choice, Sampling, choose
from jgemma.modules import Decoder

MOST_STEPS = 16
# The host looks for every stop token; the device stops a slot at once on the first few.
STOP_IDS = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Models:
    """What an engine runs."""

    target: Decoder
    draft: Decoder | None = None
    guesses: int = dataclasses.field(default=0, metadata={"static": True})
    """How many tokens are guessed at a time: by `draft`, or without one by lookup."""
    adapter_sets: int = dataclasses.field(default=1, metadata={"static": True})
    """How many `jgemma.lora.bank` has put on `target`."""
    cache_type: Any = dataclasses.field(default=None, metadata={"static": True})
    """That of the target's cache, if it is not that of its weights."""
    updates: tuple[Any, ...] = ()
    """The target's adapters, from `jgemma.lora.joined`."""

    @property
    def has_drafter(self) -> bool:
        return bool(self.draft and self.draft.drafter)

    def layers(self) -> list[tuple[LayerConfig, Any]]:
        """Each layer that has a cache, with its type: the target's, then the draft's."""
        typed = [(self.target, self.cache_type or self.target.dtype)]
        typed += [(self.draft, self.draft.dtype)] if self.draft else []
        return [
            (layer, dtype) for decoder, dtype in typed for layer in decoder.config.cached_layers
        ]

    def for_rows(self, adapters: Int[Array, " N"]) -> Decoder:
        decoder = lora.with_joined(self.target, self.updates) if any(self.updates) else self.target
        return (
            lora.select(decoder, adapters, self.adapter_sets) if self.adapter_sets > 1 else decoder
        )


class Cursors(NamedTuple):
    """Where each slot stands, and how it goes on."""

    token: Int[Array, " slots"]
    """The next input, which the caches do not hold yet; -1 if it is only an embedding."""
    position: Int[Array, " slots"]
    remaining: Int[Array, " slots"]
    """How many more tokens the slot may make. At 0 it is done."""
    stop_ids: Int[Array, "slots stops"]
    adapter: Int[Array, " slots"]
    sampling: Sampling


class State(NamedTuple):
    caches: tuple[KVCache, ...]
    history: Int[Array, "slots length"]
    """The token at each cached position."""
    inputs: Float[Array, "slots D"]
    """The embedding of each cursor's token."""
    cursors: Cursors
    hidden: Any = None
    """For a drafter, the hidden state that chose each cursor's token."""


class Chunk(NamedTuple):
    """Pieces of prompts, end to end. Position -1 is padding."""

    tokens: Int[Array, " T"]
    positions: Int[Array, " T"]
    slots: Int[Array, " T"]
    ends: Int[Array, " T"]
    """Where each token's piece ends in its prompt."""
    lengths: Int[Array, " T"]
    """The length of each token's whole prompt, on which some kinds of RoPE depend."""
    adapters: Int[Array, " T"]


def empty(models: Models, cursors: Cursors, length: int) -> State:
    decoder, slots = models.target, len(cursors.token)
    caches = [KVCache.empty(layer, slots, length, dtype) for layer, dtype in models.layers()]
    history = jnp.zeros((slots, length), jnp.int32)
    inputs = jnp.zeros((slots, decoder.config.hidden_size), decoder.dtype)
    return _pinned(
        models,
        State(tuple(caches), history, inputs, cursors, inputs if models.has_drafter else None),
    )


def _pinned(models: Models, state: State) -> State:
    """Every step leaves the state laid out alike, so that none is compiled twice."""
    mesh = models.target.mesh
    specs = [spec for x in (models.target, models.draft) if x for spec in x.cache_specs]
    caches = (sharding.pin(x, mesh, spec) for x, spec in zip(state.caches, specs, strict=True))
    return sharding.pin(state._replace(caches=()), mesh)._replace(caches=tuple(caches))


def prefill(
    models: Models, state: State, chunk: Chunk, embeddings: Float[Array, "T D"] | None
) -> State:
    """Add a chunk to the caches."""
    decoder, depth = models.for_rows(chunk.adapters), len(models.target.config.cached_layers)
    views = [PackedCache(cache, chunk.slots, chunk.positions, chunk.ends) for cache in state.caches]
    x, rest = (
        decoder.embed(chunk.tokens, embeddings),
        (chunk.tokens[:, None], chunk.positions[:, None], chunk.lengths),
    )
    _, filled = decoder.extend(x[:, None], *rest, views[:depth], outputs=False)
    if models.draft and not models.has_drafter:
        x = drafting.embed(models.draft, chunk.tokens)
        filled += models.draft.extend(x[:, None], *rest, views[depth:], outputs=False)[1]
    history = _record(state.history, chunk.slots, chunk.positions, chunk.tokens)
    return _pinned(models, state._replace(caches=tuple(x.cache for x in filled), history=history))


def fork(models: Models, state: State, source: Int[Array, ""], target: Int[Array, ""]) -> State:
    """Copy what one slot holds to another."""
    caches, history = jax.tree.map(
        lambda x: lax.dynamic_update_index_in_dim(x, x[source], target, 0),
        (state.caches, state.history),
    )
    return _pinned(models, state._replace(caches=caches, history=history))


def start(
    models: Models, state: State, cursors: Cursors, embeddings: Float[Array, "slots D"] | None
) -> State:
    """Set going each slot whose new cursor has tokens to make."""
    starts = cursors.remaining > 0
    inputs, cursors = jax.tree.map(
        lambda new, old: jnp.where(starts.reshape(-1, *[1] * (new.ndim - 1)), new, old),
        (models.target.embed(cursors.token, embeddings), cursors),
        (state.inputs, state.cursors),
    )
    return _pinned(models, state._replace(inputs=inputs, cursors=cursors))


def advance(
    models: Models, state: State, wanted: Bool[Array, " slots"], steps: Int[Array, ""]
) -> tuple[State, Choice]:
    """Make up to `steps` tokens in each wanted slot: `[MOST_STEPS, slots]`, and -1 for none."""

    def allowed(counts: Array, state: State) -> Array:
        return jnp.minimum(steps - counts, state.cursors.remaining)

    def one_pass(carry: tuple[Array, State, Choice]) -> tuple[Array, State, Choice]:
        counts, state, made = carry
        state, choices, kept = _pass(models, state, allowed(counts, state))
        order = jnp.where(kept, counts[:, None] + jnp.arange(kept.shape[1]), MOST_STEPS)
        at = order, jnp.arange(len(wanted))[:, None]
        made = jax.tree.map(lambda x, new: x.at[at].set(new, mode="drop"), made, choices)
        return counts + kept.sum(-1), state, made

    cursors = state.cursors._replace(remaining=state.cursors.remaining * wanted)
    nothing = Choice.bare(jnp.full((MOST_STEPS, len(wanted)), -1, jnp.int32))
    carry = jnp.zeros(len(wanted), jnp.int32), state._replace(cursors=cursors), nothing
    _, state, made = lax.while_loop(lambda x: allowed(x[0], x[1]).any(), one_pass, carry)
    return _pinned(models, state), sharding.pin(made, models.target.mesh)


def advance_one(
    models: Models, state: State, slot: Int[Array, ""], steps: Int[Array, ""]
) -> tuple[State, Choice]:
    """`advance` for one slot of many, at the cost of one."""
    rest = state._replace(caches=())
    own = jax.tree.map(lambda x: x[slot][None], rest)
    caches = tuple(dataclasses.replace(cache, first=slot) for cache in state.caches)
    own, made = advance(models, own._replace(caches=caches), jnp.ones(1, bool), steps)
    caches = tuple(dataclasses.replace(cache, first=None) for cache in own.caches)
    rest = jax.tree.map(lambda x, new: x.at[slot].set(new[0]), rest, own._replace(caches=()))
    made = jax.tree.map(lambda x: x.repeat(len(state.history), axis=1), made)
    return rest._replace(caches=caches), made


def _pass(models: Models, state: State, allowed: Array) -> tuple[State, Choice, Array]:
    """Run each cursor's token and the guesses after it: their choices, and which of them stand."""
    cursors, width, slots = state.cursors, models.guesses + 1, jnp.arange(len(allowed))
    depth, ahead = len(models.target.config.cached_layers), jnp.arange(width)
    positions = jnp.where(ahead < allowed[:, None], cursors.position[:, None] + ahead, -1)
    history = _record(state.history, slots, positions[:, 0], cursors.token)
    x, draft_caches = state.inputs[:, None], state.caches[depth:]
    stands, tokens = positions >= 0, cursors.token[:, None]
    if models.guesses:
        if models.draft and models.has_drafter:
            last = cursors.token, state.hidden
            guesses = drafting.by_drafter(
                models.draft,
                models.target,
                state.caches,
                last,
                positions,
                cursors.sampling,
                history,
            )
        elif models.draft:
            guesses, draft_caches = drafting.by_model(
                models.draft, draft_caches, cursors.token, positions, cursors.sampling, history
            )
        else:
            guesses = drafting.by_lookup(history, cursors.position, models.guesses)
        history = _record(history, slots[:, None], positions[:, 1:], guesses)
        x = jnp.concatenate([x, drafting.embed(models.target, guesses)], axis=1)
        tokens = jnp.concatenate([tokens, guesses], axis=1)

    adapters, sampling, seen = jax.tree.map(
        lambda x: x.repeat(width, axis=0), (cursors.adapter, cursors.sampling, history)
    )
    decoder = models.for_rows(adapters)
    hidden, caches = decoder.extend(x, tokens, positions, positions + 1, state.caches[:depth])
    choices = choose(
        decoder.logits(hidden.reshape(-1, x.shape[-1])), sampling, seen, positions.ravel()
    )
    choices = jax.tree.map(lambda x: x.reshape(len(slots), width, *x.shape[1:]), choices)
    stops = (choices.token[..., None] == cursors.stop_ids[:, None]).any(-1)
    if models.guesses:
        confirmed = ((choices.token[:, :-1] == guesses) & ~stops[:, :-1]).cumprod(-1) > 0
        stands = stands.at[:, 1:].min(confirmed)

    count = stands.sum(-1)
    token = jnp.where(count > 0, choices.token[slots, count - 1], cursors.token)
    remaining = jnp.where((stops & stands).any(-1), 0, cursors.remaining - count)
    cursors = cursors._replace(token=token, position=cursors.position + count, remaining=remaining)
    kept = hidden[slots, count - 1] if models.has_drafter else None
    return (
        State(caches + draft_caches, history, decoder.embed(token), cursors, kept),
        choices,
        stands,
    )


def _record(history: Array, slots: Array, positions: Array, tokens: Array) -> Array:
    at = slots, jnp.where(positions < 0, history.shape[1], positions)
    return history.at[at].set(tokens, mode="drop")
