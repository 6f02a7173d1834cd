"""Each kind of adapter, against PEFT and transformers, and back again."""

import jax
import numpy as np
import peft
import pytest
import torch
import transformers

import jgemma
from jgemma import JGemmaError, lora
from jgemma.api.methods import METHODS
from jgemma.formats import factors
from jgemma.text import Tokenizer
from jgemma.train.corda import oriented
from jgemma.train.preparing import prepared
from jgemma.train.settings import Settings
from tests import tiny
from tests.api.test_finetuning import ROWS
from tests.decode.checks import assert_matches_uncached, ids
from tests.formats import folders
from tests.text.tiny import write_tokenizer

KINDS = {
    "dora": ("llama", {"dora": True, "targets": "k_proj,v_proj,down_proj"}),
    "tables": ("gemma2", {"targets": "embed_tokens,lm_head,o_proj"}),
    "experts": ("gemma4_text-experts", {"targets": "gate_up_proj,down_proj"}),
    "modules": ("llama", {"targets": "q_proj", "modules": "bias,norm,lm_head"}),
}


def theirs(folder, adapter=None, rows=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    return peft.PeftModel.from_pretrained(model, adapter) if adapter else model


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_gives_its_logits_in_peft_and_merged(kind, tmp_path):
    family, settings = KINDS[kind]
    base = jgemma.load(folders.save(tmp_path / "base", family), dtype="float32")
    settings = settings | {"rank": 4, "alpha": 6, "steps": 2, "learning_rate": 0.02}
    tuned = jgemma.finetune(base, ROWS, out=tmp_path / "run", max_length=32, **settings)
    assert np.abs(tuned(folders.IDS) - base(folders.IDS)).max() > 0.05
    assert all(x.a.any() and x.b.any() for x in factors.extract(tuned.decoder).values())

    loaded = jgemma.load(tmp_path / "run", dtype="float32")
    in_peft = theirs(tmp_path / "base", jgemma.export(loaded, tmp_path / "peft", format="peft"))
    folders.assert_same_logits(tuned, in_peft)
    folders.assert_same_logits(tuned, theirs(jgemma.export(loaded, tmp_path / "hf")))
    folders.assert_same_logits(lora.fold(tuned), in_peft)
    in_peft.save_pretrained(tmp_path / "again")
    folders.assert_same_logits(jgemma.load(tmp_path / "again", dtype="float32"), in_peft)
    if kind in ("dora", "tables"):
        reply = jgemma.generate(tuned, ids(5), max_new_tokens=4, top_logprobs=5, temperature=0)
        assert_matches_uncached(tuned, ids(5), reply)


def test_doras_gradients_are_pefts(tmp_path):
    base = jgemma.load(folders.save(tmp_path / "base", "llama"), dtype="float32")
    model = lora.with_magnitudes(folders.tuned(base))
    reference = theirs(tmp_path / "base", jgemma.export(model, tmp_path / "peft", format="peft"))
    reference.requires_grad_(True)(torch.tensor(folders.IDS)).logits.square().mean().backward()
    found = factors.extract(jax.grad(lambda x: (x(folders.IDS) ** 2).mean())(model).decoder)
    layer = reference.base_model.model.model.layers[0].self_attn.v_proj
    parts = {"a": layer.lora_A, "b": layer.lora_B, "magnitude": layer.lora_magnitude_vector}
    for name, ours in found["layers.0.self_attn.v_proj"].arrays.items():
        np.testing.assert_allclose(ours, parts[name]["default"].weight.grad, atol=1e-5)


def test_corda_starts_along_the_weights_times_their_inputs_covariance(tmp_path):
    model = jgemma.load(folders.save(tmp_path, "llama"), dtype="float32")
    settings = Settings.checked(init="corda", rank=2, targets="down_proj", steps=1, batch_size=1)
    rows = [{"tokens": ids(200)}]
    course = METHODS["sft"](model, prepared(model.decoder, settings), rows, settings, None)
    a, b, alpha, _ = factors.extract(oriented(course))["layers.1.mlp.down_proj"]

    reference, seen = theirs(tmp_path), []
    down = reference.model.layers[1].mlp.down_proj.requires_grad_(False)
    down.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0].detach().double()))
    reference(torch.tensor([ids(200)]))
    covariance = seen[0].T @ seen[0]
    left, sizes, right = torch.linalg.svd(down.weight.double() @ covariance)
    want = left[:, :2] * sizes[:2] @ right[:2] @ covariance.inverse()
    np.testing.assert_allclose(alpha / 4 * b[:, :2] @ a[:2], want, atol=1e-3)
    assert np.abs(b @ a).max() < 1e-6


def test_new_tokens_get_rows_of_their_own_and_travel(tmp_path):
    folder, new = folders.save(tmp_path / "base"), ["<think>", "</think>", "<a>", "<b>"]
    before, model = (jgemma.load(folder, dtype="float32", new_tokens=x) for x in (None, new))
    first, old = len(before.tokenizer), np.asarray(before.decoder.head)
    assert model.tokenizer.encode("".join(new))[1:] == list(range(first, first + 4))
    np.testing.assert_array_equal(model.decoder.head[:first], old[:first])
    np.testing.assert_allclose(model.decoder.head[first + 3], old[:first].mean(0), atol=1e-6)
    assert len(model.decoder.head) >= len(old)

    rows = [{"prompt": "Hi", "completion": "<think>a</think><a>"}]
    tuned = jgemma.finetune(model, rows, out=tmp_path / "run", steps=2, targets="v_proj")
    assert len(np.unique(tuned.decoder.head[first : first + 4], axis=0)) == 4
    loaded = jgemma.load(tmp_path / "run", dtype="float32")
    merged, adapter = (jgemma.export(loaded, tmp_path / x, format=x) for x in ("hf", "peft"))
    folders.assert_same_logits(tuned, theirs(merged))
    folders.assert_same_logits(tuned, in_peft := theirs(folder, adapter, len(tuned.decoder.head)))
    folders.assert_same_logits(jgemma.load(adapter, dtype="float32"), in_peft)
    assert transformers.AutoTokenizer.from_pretrained(merged).encode("<a>")[-1] == first + 2
    with pytest.raises(JGemmaError, match="a token already"):
        jgemma.load(merged, new_tokens=["<a>"])


def test_a_table_shorter_than_its_tokenizer_loads_and_grows(tmp_path):
    size = len(Tokenizer.from_folder(write_tokenizer(tmp_path, extra_control=["<image>"])))
    tiny.reference("gemma3_text", vocab_size=size - 1).save_pretrained(tmp_path)
    before, model = (jgemma.load(tmp_path, new_tokens=x) for x in (None, ["<a>", "<b>"]))
    assert model.tokenizer.encode("<a><b>")[1:] == [size, size + 1]
    assert len(model.decoder.head) >= size + 2
    np.testing.assert_array_equal(model.decoder.head[: size - 1], before.decoder.head)
