import shutil

import numpy as np
import pytest
import torch
from orbax.checkpoint import v1 as ocp

import jgemma
from jgemma import JGemmaError, lora
from jgemma.formats import orbax
from tests.formats import folders


@pytest.mark.parametrize(
    ("family", "stored", "loaded"),
    [("gemma3", torch.bfloat16, "float32"), ("llama", torch.float32, "bfloat16")],
)
def test_round_trip_is_bit_for_bit(tmp_path, monkeypatch, family, stored, loaded):
    monkeypatch.setattr(orbax, "BATCH_BYTES", 100_000)
    source = folders.save(tmp_path / "source", family, stored)
    odd = torch.tensor([-0.0, float("nan"), 1e-40], dtype=stored)
    folders.rewrite(source, lambda t: t | {"rotary_emb.inv_freq": odd})
    model = jgemma.load(source, dtype=loaded)
    middle = jgemma.export(model, tmp_path / "orbax", format="orbax")
    original, moved = source.rename(tmp_path / "original"), middle.rename(tmp_path / "moved")
    again = jgemma.load(moved, dtype=loaded)
    assert again.source.fingerprint == model.source.fingerprint
    assert again.tokenizer.has_chat
    assert not folders.differing(original, jgemma.export(again, tmp_path / "back"))


def test_adapters_stay_apart_and_orbax_reads_it(tmp_path):
    source = folders.save(tmp_path / "source")
    model = folders.tuned(jgemma.load(source))
    out = jgemma.export(model, tmp_path / "out", format="orbax")
    again = jgemma.load(out)
    folders.assert_same_weights(model, again)
    assert again.decoder.layers[0].mlp.down.adapters["down_proj"].alpha == 10
    tree = ocp.load(out / "checkpoint")
    assert tree["adapters"]["layers.1.self_attn.k_proj"]["b"].shape == (32, 4)
    for name, tensor in folders.tensors(source).items():
        np.testing.assert_array_equal(tree["weights"][name], tensor.numpy())


def test_changed_weights_are_not_rounded(tmp_path):
    source = folders.save(tmp_path / "source", dtype=torch.bfloat16)
    model = lora.fold(folders.tuned(jgemma.load(source, dtype="float32"), targets=["k_proj"]))
    out = jgemma.export(model, tmp_path / "out", format="orbax")
    folders.assert_same_weights(model, jgemma.load(out, dtype="float32"))
    assert folders.read_json(out / "config.json")["dtype"] == "float32"


def test_damage_and_newer_versions(tmp_path):
    out = jgemma.export(jgemma.load(folders.save(tmp_path / "a")), tmp_path / "b", format="orbax")
    largest = max(out.glob("checkpoint/**/d/*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:1000])
    with pytest.raises(JGemmaError, match="incomplete or damaged"):
        jgemma.load(out)
    shutil.rmtree(out / "checkpoint")
    with pytest.raises(JGemmaError, match="incomplete or damaged"):
        jgemma.load(out)
    folders.edit_json(out / orbax.MANIFEST, version=2)
    with pytest.raises(JGemmaError, match=r"version 2.*Upgrade"):
        jgemma.load(out)
