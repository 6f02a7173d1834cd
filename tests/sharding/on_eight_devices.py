"""Run by test_meshes.py, in a process that has 8 simulated CPU devices."""

import json
import math
import re
import runpy
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from jax.sharding import Mesh

import jgemma
from jgemma import JGemmaError, lora, sharding
from jgemma.formats import safetensors
from jgemma.modules import layout
from jgemma.train import Recompute, grpo, make_step, next_token_loss
from jgemma.train.sft import token_scores
from tests import tiny
from tests.api.test_finetuning import ROWS, logged
from tests.decode.checks import ids
from tests.formats import folders
from tests.train.test_step import batch_of

ONE = "data=1"
MESHES = ["data=8", "fsdp=8", "tensor=2", "sequence=4", "fsdp=2,sequence=2,tensor=2", "tensor=8"]
BATCH = batch_of([5, 30, 0], 31)  # Neither size divides evenly.
BATCH.segments[1, 12:], BATCH.positions[1, 12:] = 2, np.arange(19)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return folders.save(tmp_path_factory.mktemp("base"))


def gradients(model, recompute=None):
    trainable, frozen = lora.split(model)

    def loss(trainable, frozen):
        return next_token_loss(lora.merge(trainable, frozen), BATCH, recompute)[0]

    return jax.tree.leaves(jax.jit(jax.value_and_grad(loss))(trainable, frozen))


def assert_same(got, want):
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max() + 1e-6, rtol=0)


def results(model):
    model = folders.tuned(model)
    replies = jgemma.generate(model, [ids(3), ids(40)], max_new_tokens=12)
    return gradients(model), [reply.tokens for reply in replies]


@pytest.fixture(scope="module")
def alone(base):
    return results(jgemma.load(base, mesh=ONE))


@pytest.mark.parametrize("mesh", MESHES)
def test_loss_gradients_and_greedy_text_are_one_devices(base, alone, mesh):
    grads, replies = results(jgemma.load(base, mesh=mesh))
    assert_same(grads, alone[0])
    assert replies == alone[1]


@pytest.mark.parametrize("family", ["llama", "gemma", "gemma3n_text", "gemma4_text-experts"])
def test_gradients_of_every_weight_with_recomputation(family):
    decoder = lora.unfreeze(tiny.decoder(family))
    split = layout.shard(decoder, sharding.make_mesh("fsdp=2,sequence=2,tensor=2"))
    assert_same(gradients(split, Recompute(1, mlp_tile=10)), gradients(decoder))


@pytest.mark.parametrize("family", ["llama", "gemma4_text-experts"])
def test_other_adapters_and_a_shared_prompt(family):
    others = ["embed_tokens", "lm_head", "gate_up_proj", "down_proj"]
    decoder = lora.add(
        tiny.decoder(family), 2, targets=["k_proj", "o_proj"] if family == "llama" else others
    )
    trained, frozen = lora.split(lora.with_magnitudes(decoder) if family == "llama" else decoder)
    decoder = lora.merge(jax.tree.map(lambda x: x + 0.02, trained), frozen)
    batch = grpo.grouped([np.array(ids(12))], [[ids(3), ids(9)]], np.ones((1, 2)), 27)

    def gradient(decoder):
        trained, frozen = lora.split(decoder)
        scores = jax.grad(
            lambda x, rest: token_scores(lora.merge(x, rest), batch, shared=True).sum()
        )
        return jax.tree.leaves(jax.jit(scores)(trained, frozen))

    split = layout.shard(decoder, sharding.make_mesh("fsdp=2,sequence=2,tensor=2"))
    assert_same(gradient(split), gradient(decoder))


@pytest.mark.parametrize("kind", ["nf4", "int8", "fp8"])
def test_quantised_weights_and_their_export(kind, tmp_path):
    tiny.reference("llama", hidden_size=128, intermediate_size=256).save_pretrained(tmp_path / "b")
    one, many = (
        folders.tuned(jgemma.load(tmp_path / "b", quantize=kind, mesh=mesh))
        for mesh in (ONE, "fsdp=4,tensor=2")
    )
    codes = many.decoder.layers[0].mlp.down.weight.get_value().codes
    assert codes.addressable_shards[0].data.size == codes.size // 8
    np.testing.assert_allclose(many(folders.IDS), one(folders.IDS), atol=1e-3)
    assert not folders.differing(
        jgemma.export(one, tmp_path / "1"), jgemma.export(many, tmp_path / "8")
    )


def test_tensor_parallelism_exchanges_no_weights_and_no_logits():
    decoder = tiny.decoder("llama", vocab_size=4096, hidden_size=128, intermediate_size=512)
    decoder = layout.shard(lora.add(decoder, rank=2), sharding.make_mesh("tensor=2"))
    (trainable, frozen), optimizer = lora.split(decoder), optax.sgd(0.1)
    step, batch = make_step(next_token_loss, optimizer), batch_of([8], 8)
    text = step.lower(trainable, optimizer.init(trainable), frozen, batch).compile().as_text()
    moved = re.findall(r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute)\(", text)
    shapes = [shape for result in moved for shape in re.findall(r"\[([\d,]+)\]", result)]
    # The largest is the stream, 8 x 128. The smallest weight is 128 x 64, and logits are 8 x 4096.
    assert max(math.prod(map(int, shape.split(","))) for shape in shapes) == 8 * 128


def test_fsdp_keeps_no_gathered_weights_for_the_backward_pass():
    decoder = tiny.decoder("llama", num_hidden_layers=12, hidden_size=256, intermediate_size=1024)
    whole = sum(x.nbytes for x in jax.tree.leaves(decoder))
    trainable, frozen = lora.split(layout.shard(lora.add(decoder, 1), sharding.make_mesh("fsdp=8")))

    def residuals(trainable, frozen):
        batch = batch_of([4], 4)
        return jax.vjp(lambda x: next_token_loss(lora.merge(x, frozen), batch)[0], trainable)[1]

    # Sizes are over all devices, so the shards count once and gathered weights would count 8 times.
    saved = jax.tree.leaves(jax.eval_shape(residuals, trainable, frozen))
    assert sum(x.size * x.dtype.itemsize for x in saved) < 3 * whole


@pytest.mark.parametrize("full", [False, True])
def test_a_run_goes_on_with_other_devices(base, full, tmp_path):
    settings = {"batch_size": 4, "packing": False, "full": full, "warmup": 9, "learning_rate": 0.01}
    for mesh, steps in (("data=4,tensor=2", 2), ("fsdp=2", 4)):
        model = jgemma.load(base, mesh=mesh)
        tuned = jgemma.finetune(model, ROWS, out=tmp_path / "moved", steps=steps, **settings)
    want = jgemma.finetune(
        jgemma.load(base, mesh=ONE), ROWS, out=tmp_path / "one", steps=4, **settings
    )
    np.testing.assert_allclose(*(logged(tmp_path / x, "loss") for x in ("moved", "one")), rtol=1e-4)
    for model in (tuned, jgemma.load(tmp_path / "moved")):
        assert jgemma.evaluate(model, ROWS) == pytest.approx(jgemma.evaluate(want, ROWS), rel=1e-3)


def test_one_key_head_by_default_and_under_tensor_parallelism(tmp_path):
    folder = folders.save(tmp_path, "gemma")
    want = jgemma.load(folder, mesh=ONE)(folders.IDS)
    for mesh in (None, "tensor=2"):
        np.testing.assert_allclose(jgemma.load(folder, mesh=mesh)(folders.IDS), want, atol=1e-4)


def test_the_tpu_vm_example(base, tmp_path, capsys):
    (rows := tmp_path / "rows.json").write_text(json.dumps(ROWS))
    main = runpy.run_path(Path(__file__).parents[2] / "examples/tpu_vm.py")["main"]
    main(base, rows, tmp_path / "lora")
    assert "loss" in capsys.readouterr().out
    assert (
        jgemma.evaluate(jgemma.load(tmp_path / "lora"), ROWS)["loss"]
        < (jgemma.evaluate(jgemma.load(base), ROWS)["loss"])
    )


def test_the_default_uses_every_device(base, monkeypatch):
    assert jgemma.load(base).kernels.endswith("data=8")
    monkeypatch.setattr("jgemma.backend.free_memory", lambda: 10**5)
    assert jgemma.load(base).kernels.endswith("fsdp=8")


def test_a_host_reads_only_the_rows_of_its_own_devices(base, monkeypatch):
    from jgemma.formats import checkpoint, streaming

    mesh, read, sizes = sharding.make_mesh("fsdp=8"), safetensors.Safetensors.read, []
    every = jax.sharding.NamedSharding.devices_indices_map

    def spy(self, name, rows=slice(None), into=None):
        values = read(self, name, rows, into)
        sizes.append(len(values) * (name == folders.EMBEDDING))
        return values

    def two(where, shape):
        return dict(list(every(where, shape).items())[:2])

    monkeypatch.setattr(jax.sharding.NamedSharding, "addressable_devices_indices_map", two)
    monkeypatch.setattr(streaming, "_send", lambda values, *_: values)
    monkeypatch.setattr(checkpoint, "_CHUNK_VALUES", 120)
    monkeypatch.setattr(safetensors.Safetensors, "read", spy)
    jgemma.load(base, mesh=mesh)
    assert sum(sizes) == 400 / 4 + 3  # The fingerprint reads three.


def test_forms_of_mesh():
    own = Mesh(np.array(jax.devices()).reshape(2, 4), ("tensor", "fsdp"))
    for form in (own, {"fsdp": 4, "tensor": -1}, "tensor=2, fsdp=4"):
        assert sharding.describe(sharding.make_mesh(form)) == "fsdp=4,tensor=2"
    for bad in ("fsdp", "model=2", "fsdp=16", "fsdp=3,tensor=-1", "data=0"):
        with pytest.raises(JGemmaError, match="mesh"):
            sharding.make_mesh(bad)
