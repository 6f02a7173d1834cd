"""Laying requests out as the arrays that the steps take."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jgemma.decode.reply import Reply
from jgemma.decode.request import Request
from jgemma.decode.sampling import Sampling
from jgemma.decode.steps import STOP_IDS, Chunk, Cursors

# Below this, dividing by the temperature overflows; the draw is the best token anyway.
_COLDEST = 1e-20


class Piece(NamedTuple):
    """Positions `[start, end)` of a prompt, bound for a slot."""

    request: Request
    slot: int
    start: int
    end: int


def chunk_of(pieces: Sequence[Piece], size: int) -> tuple[Chunk, np.ndarray | None]:
    chunk = Chunk(*np.zeros((len(Chunk._fields), size), np.int32))
    chunk.positions[:] = -1
    given, at = [], 0
    for request, slot, start, end in pieces:
        rows = slice(at, at + end - start)
        chunk.tokens[rows], chunk.positions[rows] = request.tokens[start:end], np.arange(start, end)
        chunk.slots[rows], chunk.ends[rows], chunk.lengths[rows] = slot, end, len(request.tokens)
        chunk.adapters[rows] = request.adapter
        if request.embeddings is not None:
            given.append((rows, request.embeddings[start:end]))
        at = rows.stop
    return chunk, _embeddings(given, size)


def cursors_of(replies: Mapping[int, Reply], slots: int) -> tuple[Cursors, np.ndarray | None]:
    """A cursor at the last prompt token of each reply, by slot. The other slots' are done."""
    token, position, remaining, top_k, adapter = np.zeros((5, slots), np.int32)
    temperature, top_p, min_p, penalty = np.ones((4, slots), np.float32)
    stop_ids = np.full((slots, STOP_IDS), -1, np.int32)
    key, logprobs = np.zeros((slots, 2), np.uint32), np.zeros(slots, bool)
    given = []
    for at, reply in replies.items():
        request, settings = reply.request, reply.request.settings
        token[at], position[at] = request.tokens[-1], len(request.tokens) - 1
        remaining[at], key[at] = reply.most_tokens, request.key()
        stop_ids[at, : len(settings.stop_ids)] = settings.stop_ids[:STOP_IDS]
        temperature[at] = settings.temperature if settings.temperature > _COLDEST else 0
        top_k[at] = min(settings.top_k, np.iinfo(np.int32).max)
        top_p[at], min_p[at] = settings.top_p, settings.min_p
        penalty[at] = settings.repetition_penalty
        logprobs[at], adapter[at] = settings.scored, request.adapter
        if request.embeddings is not None:
            given.append((slice(at, at + 1), request.embeddings[-1:]))
    sampling = Sampling(key, temperature, top_k, top_p, min_p, penalty, logprobs)  # type: ignore[arg-type]
    cursors = Cursors(token, position, remaining, stop_ids, adapter, sampling)  # type: ignore[arg-type]
    return cursors, _embeddings(given, slots)


def _embeddings(given: Sequence[tuple[slice, np.ndarray]], size: int) -> np.ndarray | None:
    if not given:
        return None
    embeddings = np.zeros((size, given[0][1].shape[1]), np.float32)
    for rows, values in given:
        embeddings[rows] = values
    return embeddings
