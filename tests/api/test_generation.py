import json

import numpy as np
import pytest
import torch
import transformers

import jgemma
from jgemma.api.chat import Chat
from jgemma.api.model import Model
from jgemma.console import console
from jgemma.decode import Engine
from tests import tiny
from tests.decode.checks import assert_matches_uncached, assert_same_logprobs, compiles, gemma2, ids
from tests.text.tiny import END_OF_TURN, EOS, write_tokenizer

SAMPLED = {"temperature": 1.0, "seed": 3, "max_new_tokens": 40}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0}
LONGROPE = {
    "rope_type": "longrope",
    "factor": 4.0,
    "original_max_position_embeddings": 48,
    "short_factor": [1.0] * 8,
    "long_factor": [1.0 + pair for pair in range(8)],
}


def pair(folder, family, **changes):
    reference = tiny.reference(family, **changes)
    reference.save_pretrained(folder)
    return jgemma.load(folder), reference


def assert_as_transformers(completion, reference, prompt, count, **settings):
    out = reference.generate(
        torch.tensor([prompt]),
        max_new_tokens=count,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **settings,
    )
    assert completion.tokens == out.sequences[0, len(prompt) :].tolist()
    assert_same_logprobs(completion, torch.cat(out.logits).log_softmax(-1).numpy())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.reference("gemma2").save_pretrained(folder)
    return write_tokenizer(folder)


@pytest.fixture(scope="module")
def model(folder):
    return jgemma.load(folder)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_step_equals_transformers_and_an_uncached_pass(tmp_path, family):
    model, reference = pair(tmp_path, family)
    # The ring of 128 wraps while the prompt of 120 is decoded, and inside the prompt of 300.
    prompts = [ids(length) for length in (1, 7, 8, 9, 30, 120, 300)]
    completions = jgemma.generate(model, prompts, max_new_tokens=20, top_logprobs=20, slots=4)
    for prompt, completion in zip(prompts, completions, strict=True):
        assert_as_transformers(completion, reference, prompt, 20)
        assert_matches_uncached(model, prompt, completion)


@pytest.mark.parametrize(("rope", "context"), [(DYNAMIC, 48), (LONGROPE, 192)])
def test_rope_that_depends_on_length(tmp_path, rope, context):
    changes = {"rope_scaling": rope, "max_position_embeddings": context}
    model, _ = pair(tmp_path, "llama", **changes)
    prompts = [ids(150)[:length] for length in (40, 150, 5, 45)]
    completions = jgemma.generate(model, prompts, max_new_tokens=20, top_logprobs=20, slots=2)
    for prompt, completion in zip(prompts, completions, strict=True):
        # transformers remembers the longest sequence that a model has seen.
        assert_as_transformers(completion, tiny.reference("llama", **changes), prompt, 20)


def test_repetition_penalty(model):
    settings = {"max_new_tokens": 30, "top_logprobs": 1}
    completion = jgemma.generate(model, ids(40), repetition_penalty=1.5, **settings)
    stops = {"repetition_penalty": 1.5, "eos_token_id": [EOS, END_OF_TURN]}
    assert_as_transformers(completion, tiny.reference("gemma2"), ids(40), 30, **stops)
    assert completion.tokens != jgemma.generate(model, ids(40), **settings).tokens


@pytest.mark.hub
def test_real_smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    messages = [{"role": "user", "content": "Tell me a long story about a lighthouse keeper."}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = reference.generate(**prompt, max_new_tokens=64, do_sample=False)[0, -64:].tolist()
    model = jgemma.load(name, dtype="float32")
    completion = jgemma.generate(model, messages, max_new_tokens=64, temperature=0)
    assert (completion.tokens, completion.text) == (expected, tokenizer.decode(expected))


def test_every_form_of_prompt(model):
    tokens = model.tokenizer.encode_prompt("Hi")
    embeddings = model.decoder.embed(np.array(tokens))
    forms = ["Hi", [{"role": "user", "content": "Hi"}], tokens, np.array(tokens), embeddings]
    alone = [jgemma.generate(model, form, **SAMPLED) for form in forms]
    assert alone == [alone[0]] * 5 == jgemma.generate(model, forms, slots=4, **SAMPLED)
    assert jgemma.generate(model, np.array([tokens]), **SAMPLED) == alone[:1]
    assert str(alone[0]) == f"{alone[0]}" == model.tokenizer.decode(alone[0].tokens) != ""
    raw = jgemma.generate(model, "Hi", chat=False, **SAMPLED)
    assert raw == jgemma.generate(model, model.tokenizer.encode("Hi"), **SAMPLED) != alone[0]


def test_many_prompts_come_back_in_order_whatever_the_slots(model):
    prompts = [ids(1 + seed * 7 % 45, seed) for seed in range(60)]
    settings = SAMPLED | {"stop": range(7, 30), "top_k": 100}
    batch = jgemma.generate(model, prompts, slots=4, **settings)
    assert batch == [jgemma.generate(model, prompt, **settings) for prompt in prompts]
    assert {completion.finish_reason for completion in batch} == {"stop", "length"}


def test_seeds_and_samples(model):
    first, second = jgemma.generate(model, ["Hi", "Ho"], n=3, slots=4, **SAMPLED)
    assert len({completion.text for completion in first + second}) == 6
    assert second == jgemma.generate(model, "Ho", n=3, slots=1, **SAMPLED)
    assert first[0] == jgemma.generate(model, "Hi", **SAMPLED)
    unseeded = jgemma.generate(model, ["Hi"] * 4, **SAMPLED | {"seed": None})
    assert len({completion.text for completion in unseeded}) > 1


@pytest.mark.parametrize("stop", [EOS, END_OF_TURN, 300])
def test_stops_on_eos_end_of_turn_and_the_generation_config(tmp_path, stop):
    reference = tiny.reference("gemma2")
    with torch.no_grad():
        reference.model.embed_tokens.weight[stop] *= 30
    reference.save_pretrained(write_tokenizer(tmp_path))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [299, 300]}))
    completion = jgemma.generate(jgemma.load(tmp_path), [2, stop])
    assert (completion.tokens, completion.text, completion.finish_reason) == ([stop], "", "stop")


def test_stop_strings_span_tokens_and_are_held_back(model):
    whole = jgemma.generate(model, "Hi", **SAMPLED)
    stop = whole.text[8:14]
    cut = jgemma.generate(model, "Hi", stop=["never", stop], **SAMPLED)
    assert (cut.text, cut.finish_reason) == (whole.text.split(stop)[0], "stop")
    pieces = jgemma.stream(model, "Hi", stop=stop, **SAMPLED)
    assert "".join(pieces) == cut.text and pieces.completion == cut
    # What only began like a stop string is released at the end.
    pieces = list(jgemma.stream(model, "Hi", stop=whole.text[-4:] + "more", **SAMPLED))
    assert "".join(pieces) == whole.text and len(pieces) > 5


def test_a_reply_ends_at_the_context_limit():
    model = Model(tiny.decoder("gemma2", max_position_embeddings=50))
    completion = jgemma.generate(model, ids(30), max_new_tokens=10**12)
    assert (len(completion.tokens), completion.finish_reason) == (20, "length")


def test_similar_calls_compile_nothing(model):
    with compiles() as first:
        for length in range(2, 800, 40):
            jgemma.generate(model, ids(length), max_new_tokens=3)
    with compiles() as second:
        jgemma.generate(model, "New text", top_p=0.5, logprobs=True, stop="x", **SAMPLED)
    assert len(first) <= 5 and not second


def test_compiling_is_announced_once_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(type(console), "is_terminal", True)
    model = Model(tiny.decoder("gemma", num_hidden_layers=1))
    with compiles() as seen:
        for _ in range(2):
            jgemma.generate(model, [5, 6], max_new_tokens=1)
    assert capsys.readouterr().err.count("Compiling") == 1 and len(seen) == 4


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        (["Hi", "", "Ho"], {}, r"prompts\[1\].*empty"),
        ([[5], [5] * 4096], {}, r"prompts\[1\].*4,096 tokens.*limit is 4,096"),
        ([[5], [5, 400]], {}, r"prompts\[1\].*400"),
        ([5, -1], {}, "-1"),
        ([5, 1.5], {}, "whole numbers"),
        ([5, [6]], {}, "mixture"),
        (None, {}, "A prompt is text"),
        (b"Hi", {}, "not bytes"),
        ({"role": "user", "content": "Hi"}, {}, "list of messages"),
        (np.zeros((3, 5)), {}, r"\[length, 48\]"),
        (np.full((3, 48), np.nan), {}, "NaN"),
        ("Hi", {"temperature": -1}, "temperature"),
        ("Hi", {"temperature": float("nan")}, "temperature"),
        ("Hi", {"top_p": 1.5}, "top_p"),
        ("Hi", {"top_k": 0.5}, "top_k"),
        ("Hi", {"min_p": "0.1"}, "min_p"),
        ("Hi", {"max_new_tokens": 0}, "max_new_tokens"),
        ("Hi", {"repetition_penalty": 0}, "repetition_penalty"),
        ("Hi", {"seed": 0.5}, "seed"),
        ("Hi", {"stop": [""]}, "stop"),
        ("Hi", {"n": 0}, "n must"),
        ("Hi", {"slots": 0}, "slots"),
    ],
)
def test_bad_input_is_refused_before_any_work(model, monkeypatch, prompt, settings, message):
    monkeypatch.delattr("jgemma.decode.engine.Programs")
    with pytest.raises(jgemma.JGemmaError, match=message):
        jgemma.generate(model, prompt, **settings)


def test_what_needs_a_tokenizer_or_one_prompt_says_so(model):
    for call, message in [
        (lambda: jgemma.generate(gemma2(), "Hi"), "token ids"),
        (lambda: jgemma.generate(gemma2(), [5], stop="x"), "tokenizer"),
        (lambda: jgemma.stream(gemma2(), [5]), "tokenizer"),
        (lambda: Chat(gemma2()), "tokenizer"),
        (lambda: jgemma.stream(model, ["a", "b"]), "one prompt"),
        (lambda: jgemma.stream(model, "a", temprature=1), "temprature"),
    ]:
        with pytest.raises(jgemma.JGemmaError, match=message):
            call()


def test_a_chat_reuses_its_cache_past_the_window(model):
    chat, held = Chat(model, "Be brief", top_logprobs=20, **SAMPLED | {"max_new_tokens": 10}), 0
    for turn in range(4):
        reply = chat.send(f"Message {turn}: " + "so " * 15)
        text = "".join(reply)
        assert chat.messages[-1] == {"role": "assistant", "content": text}
        prompt = model.tokenizer.encode_chat(chat.messages[:-1])
        assert_matches_uncached(model, prompt, reply.completion)
        assert reply.reply.cached_tokens >= held
        held = len(prompt)
    assert held > 256 and len(chat.messages) == 9


def test_a_chat_survives_refusal_abandonment_and_interruption(model, monkeypatch):
    chat = Chat(model, top_logprobs=1, **SAMPLED)
    with pytest.raises(jgemma.JGemmaError, match="context limit"):
        chat.send("x" * 5000)
    assert chat.messages == []
    begun = next(chat.send("One"))

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Engine, "_advance", interrupt)
        next(chat.send("Two"))
    reply = chat.send("Three")
    text = "".join(reply)
    assert [message["content"] for message in chat.messages] == ["One", begun, "Three", text]
    assert_matches_uncached(
        model, model.tokenizer.encode_chat(chat.messages[:-1]), reply.completion
    )
