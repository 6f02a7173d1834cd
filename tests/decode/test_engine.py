import numpy as np
import pytest

from jgemma import JGemmaError
from jgemma.decode import Engine, Models, Request, Settings, sizes
from tests.decode.checks import assert_matches_uncached, gemma2, ids


def request(prompt, **settings):
    settings = {"max_new_tokens": 20, "top_logprobs": 20} | settings
    return Request(np.array(prompt, np.int32), Settings(**settings))


def engine_with(slots):
    return Engine(gemma2().decoder, length=512, slots=slots)


def finish(engine, reply):
    while engine.busy:
        engine.step()
    assert_matches_uncached(gemma2(), reply.request.tokens, reply.completion())
    return reply


def test_requests_come_and_go_without_touching_each_other():
    engine, rng, replies = engine_with(4), np.random.default_rng(0), []
    for seed in range(30):
        prompt = ids(rng.choice([1, 2, 9, 40, 150, 400]), seed % 2)
        settings = {"temperature": seed % 3 / 2, "top_p": (0.8, 1)[seed % 2], "seed": seed}
        replies.append(engine.submit(request(prompt, stop_ids=tuple(range(12)), **settings)))
        for _ in range(rng.integers(4)):
            engine.step()
        if seed % 3 == 0:
            engine.cancel(rng.choice(replies[-5:]))
    assert {reply.finish_reason for reply in replies} >= {"stop", "length", "cancelled"}
    alone = engine_with(1)
    for reply in replies:
        if reply.finish_reason != "cancelled":
            finish(engine, reply)
            assert reply.tokens == finish(alone, alone.submit(reply.request)).tokens


def test_a_long_prompt_does_not_stall_others_and_can_be_cancelled_half_way():
    engine = Engine(gemma2().decoder, length=1024, slots=4)
    short = engine.submit(request(ids(3)))
    engine.step()
    long = engine.submit(request(ids(1000)))
    assert engine.step() == [short]
    engine.cancel(long)
    assert (long.finish_reason, long.tokens) == ("cancelled", [])
    assert finish(engine, engine.submit(request(ids(1000)[:480]))).cached_tokens == 479


def test_a_slot_is_reused_only_while_its_ring_holds_the_window():
    engine, prompt = engine_with(1), ids(300)
    first = finish(engine, engine.submit(request(prompt)))
    longer = [*prompt, *first.tokens, *ids(9)]
    assert finish(engine, engine.submit(request(longer))).cached_tokens == 319
    assert finish(engine, engine.submit(request([*prompt[:250], 3, 4]))).cached_tokens == 250
    # Little is taken back from the last reply, but the one before overwrote this window.
    assert finish(engine, engine.submit(request([*prompt[:200], 3, 4]))).cached_tokens == 0


def test_samples_share_one_prefill():
    engine, shared = engine_with(4), request(ids(200), temperature=1, seed=0)
    replies = [engine.submit(Request(shared.tokens, shared.settings, sample=n)) for n in range(4)]
    assert [finish(engine, reply).cached_tokens for reply in replies] == [0, 199, 199, 199]
    assert len({tuple(reply.tokens) for reply in replies}) == 4


def test_slots_follow_free_memory(monkeypatch):
    decoder = Models(gemma2().decoder)
    each = sizes.slot_bytes(decoder, 1024)
    monkeypatch.setattr(sizes.backend, "free_memory", lambda: 10 * each)
    assert [sizes.slots_for(decoder, 1024, count) for count in (1, 3, 10_000)] == [1, 4, 6]
    monkeypatch.setattr(sizes.backend, "free_memory", lambda: each - 1)
    with pytest.raises(JGemmaError, match="Lower max_new_tokens"):
        Engine(decoder, length=1024)
