"""Checkpoint folders written by transformers, and ways to inspect and spoil them."""

import functools
import json

import jax
import numpy as np
import torch
import transformers
from flax import nnx
from safetensors.torch import load_file, save_file

from jgemma import lora
from tests import tiny
from tests.text.tiny import write_tokenizer

IDS = np.random.default_rng(0).integers(3, 400, (2, 12))
EMBEDDING = "model.embed_tokens.weight"
K_PROJ = "model.layers.1.self_attn.k_proj.weight"

_reference = functools.cache(tiny.reference)


def save(folder, family="gemma2", dtype=torch.float32, **options):
    model = _reference(family)
    state = {name: tensor.to(dtype) for name, tensor in model.state_dict().items()}
    if model.config.tie_word_embeddings:
        del state["lm_head.weight"]
    model.save_pretrained(folder, state_dict=state, **options)
    edit_json(folder / "config.json", dtype=str(dtype).removeprefix("torch."))
    return write_tokenizer(folder)


def edit_json(path, **changes):
    path.write_text(json.dumps(read_json(path) | changes))


def read_json(path):
    return json.loads(path.read_text())


def tensors(folder):
    return {n: t for path in folder.glob("*.safetensors") for n, t in load_file(path).items()}


def rewrite(folder, change, file="model.safetensors"):
    changed = change({name: t.clone() for name, t in load_file(folder / file).items()})
    (folder / file).unlink()
    save_file({name: t.clone() for name, t in changed.items()}, folder / file, {"format": "pt"})


def differing(first, second):
    """The names of the tensors whose type or bits differ between two folders."""
    first, second = tensors(first), tensors(second)
    assert first.keys() == second.keys()

    def bits(tensor):
        return tensor.dtype, tensor.shape, tensor.flatten().view(torch.uint8).numpy().tobytes()

    return {name for name in first if bits(first[name]) != bits(second[name])}


def in_transformers(folder, dtype=torch.float32, **options):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model


def assert_same_logits(ours, theirs):
    with torch.no_grad():
        expected = theirs(input_ids=torch.tensor(IDS)).logits.numpy()
    np.testing.assert_allclose(ours(IDS), expected, atol=1e-4, rtol=0)


def assert_same_weights(first, second):
    for one, other in zip(*(jax.tree.leaves(m.decoder) for m in (first, second)), strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


def tuned(model, size=0.05, **options):
    """The model with adapters that change it, and whose alpha is not their rank."""
    random = np.random.default_rng(1)
    model = lora.add(model, **{"rank": 4, "alpha": 10} | options)
    for path, variable in nnx.iter_graph(model):
        if path and path[-1] == "b":
            b = random.normal(0, size, variable.shape).astype(np.float32)
            variable.set_value(jax.device_put(b))
    return model
