import dataclasses

import numpy as np
import pytest

import jgemma
from jgemma import JGemmaError, Model, lora
from jgemma.decode import Engine, Models, Request, Settings, drafting, steps
from jgemma.decode.inputs import cursors_of
from jgemma.decode.reply import Reply
from tests import tiny
from tests.decode.checks import assert_matches_uncached, gemma2, ids
from tests.formats.folders import tuned

PROMPTS = [ids(1), ids(9) * 3, ids(140), ids(30)]
SETTINGS = [
    {"max_new_tokens": 200},
    {"max_new_tokens": 200, "temperature": 0.7, "top_k": 5, "seed": 1, "repetition_penalty": 1.2},
    {"max_new_tokens": 99, "temperature": 1, "seed": 2, "stop": range(5)},
]


@pytest.mark.parametrize("kind", ["lookup", "similar", "unrelated"])
def test_guesses_change_no_reply_though_the_ring_wraps(kind):
    model = gemma2()
    draft = {
        "lookup": lambda: "lookup",
        "similar": lambda: tuned(model, size=0.01),
        "unrelated": lambda: Model(tiny.decoder("llama", vocab_size=416)),
    }[kind]()
    for settings in SETTINGS:
        got = jgemma.generate(model, PROMPTS, draft=draft, top_logprobs=2, **settings)
        want = jgemma.generate(model, PROMPTS, **settings)
        assert [(c.tokens, c.finish_reason) for c in got] == [
            (c.tokens, c.finish_reason) for c in want
        ]
        assert_matches_uncached(model, PROMPTS[2], got[2])


def test_right_guesses_give_several_tokens_in_one_pass():
    models = Models(gemma2().decoder, gemma2().decoder, guesses=3)
    request = Request(np.array([7], np.int32), Settings(temperature=1, seed=0))
    cursors = cursors_of({0: Reply(request, 128, None)}, 1)[0]
    state = steps.start(models, steps.empty(models, cursors, length=128), cursors, None)
    assert steps._pass(models, state, np.array([9]))[2].all()


def test_lookup_prefers_the_longest_match_and_repeats_a_short_loop():
    history = np.array([[1, 2, 7, 8, 9, 2, 5, 1, 2, 0], [3, 4, 5, 4, 5, 0, 0, 0, 0, 0]])
    assert drafting.by_lookup(history, np.array([8, 4]), 3).tolist() == [[7, 8, 9], [4, 5, 4]]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"draft": "guess"}, "draft must be"),
        ({"draft_tokens": 2}, "needs a draft"),
        ({"draft": "lookup", "draft_tokens": 99}, "1 to 15"),
        ({"kv_cache": "int4"}, "kv_cache"),
    ],
)
def test_bad_settings(settings, cause):
    with pytest.raises(JGemmaError, match=cause):
        jgemma.generate(gemma2(), [7], **settings)


def test_an_fp8_cache_moves_log_probabilities_only_a_little():
    exact, rounded = (
        jgemma.generate(gemma2(), ids(200), max_new_tokens=1, top_logprobs=20, kv_cache=kind)
        for kind in (None, "fp8")
    )
    gap = np.subtract(*(list(c.top_logprobs[0].values()) for c in (exact, rounded)))
    assert 0 < np.abs(gap).max() < 0.1


def test_each_row_of_a_batch_uses_its_own_adapters():
    base = gemma2()
    models = [base, tuned(base), tuned(base, rank=2, targets=["k_proj", "down_proj"])]
    bank = Models(lora.bank(models).decoder, adapter_sets=3)
    engine = Engine(bank, length=512, slots=2)
    shared = Request(np.array(ids(60), np.int32), Settings(max_new_tokens=12, top_logprobs=5))
    replies = [engine.submit(dataclasses.replace(shared, adapter=n)) for n in (1, 0, 2, 1)]
    while engine.busy:
        engine.step()
    for reply in replies:
        assert_matches_uncached(models[reply.request.adapter], ids(60), reply.completion())
