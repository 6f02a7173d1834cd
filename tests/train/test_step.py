"""Gradients against PEFT's, and the ways of saving memory against none."""

import jax
import numpy as np
import optax
import peft
import pytest
import torch

import jgemma
from jgemma import lora
from jgemma.data import Batch
from jgemma.formats import factors
from jgemma.train import Recompute, make_step, next_token_loss
from tests import tiny
from tests.formats import folders


def batch_of(scored, length):
    """A row for each of `scored`, with that many labels at its end."""
    ids = np.random.default_rng(0).integers(3, 400, (len(scored), length + 1), np.int32)
    positions = np.tile(np.arange(length, dtype=np.int32), (len(scored), 1))
    labels = np.where(positions >= length - np.array(scored)[:, None], ids[:, 1:], -1)
    return Batch(ids[:, :-1], positions, np.ones_like(positions), labels)


def gradients(model, batch, micro_batches=1, recompute=None):
    """The step's metrics, and a decoder whose adapters hold their gradients."""
    keep = optax.GradientTransformation(optax.tree.zeros_like, lambda grads, *_: (grads, grads))
    step = make_step(
        lambda model, rows: next_token_loss(model, rows, recompute),
        keep,
        micro_batches=micro_batches,
    )
    trainable, frozen = lora.split(model)
    trainable = jax.tree.map(lambda x: x.copy(), trainable)
    _, grads, metrics = step(trainable, keep.init(trainable), frozen, batch)
    return metrics, factors.extract(lora.merge(grads, frozen).decoder)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        (family, None)
        for family in (
            "gemma",
            "gemma2",
            "gemma3_text",
            "llama",
            "gemma3n_text",
            "gemma4_text",
            "gemma4_text-experts",
        )
    ]
    + [("gemma2", ["v_proj", "up_proj"])],
)
def test_loss_and_gradients_match_peft(family, targets, tmp_path):
    base = folders.save(tmp_path / "base", family)
    model = folders.tuned(jgemma.load(base, dtype="float32"), targets=targets)
    adapter = jgemma.export(model, tmp_path / "adapter", format="peft")
    theirs = peft.PeftModel.from_pretrained(
        folders.in_transformers(base), adapter, is_trainable=True
    )
    batch = batch_of([5, 30], 30)
    logits = theirs(input_ids=torch.tensor(batch.tokens).long()).logits
    labels = torch.tensor(batch.labels).long()
    loss = torch.nn.functional.cross_entropy(logits.mT, labels, ignore_index=-1)
    loss.backward()
    metrics, ours = gradients(model, batch)
    assert (metrics.loss, metrics.terms) == (pytest.approx(loss.item(), abs=1e-5), 35)
    expected = {name: p.grad for name, p in theirs.named_parameters() if p.requires_grad}
    assert len(expected) == 2 * len(ours)
    for name, (a, b, *_) in ours.items():
        name = name.replace("experts.gate_up_proj", "experts.base_layer").replace(
            "experts.down_proj", "experts"
        )
        for half, grad in {"A": a, "B": b}.items():
            want = expected[f"base_model.model.model.{name}.lora_{half}.default.weight"].numpy()
            np.testing.assert_allclose(grad, want, atol=1e-4 * np.abs(want).max(), rtol=0)


@pytest.fixture(scope="module")
def plain():
    model, batch = folders.tuned(jgemma.Model(tiny.decoder("gemma2"))), batch_of([2, 200], 210)
    return model, batch, gradients(model, batch)


@pytest.mark.parametrize(
    "saving",
    [
        {"micro_batches": 2},
        {"recompute": Recompute(1, keep_attention=True)},
        {"recompute": Recompute(2, mlp_tile=100, logit_rows=50)},
        {"recompute": Recompute(2, keep_attention=True, offload=True)},
    ],
    ids=["accumulation", "one layer", "tiles", "offload"],
)
def test_saving_memory_changes_no_result(plain, saving):
    model, batch, want = plain
    got = gradients(model, batch, **saving)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5 * np.abs(theirs).max(), rtol=0)


def test_shared_keys_get_the_same_gradients_under_recomputation():
    model, batch = folders.tuned(jgemma.Model(tiny.decoder("gemma4_text"))), batch_of([20], 20)
    for block in model.decoder.layers:  # Unscaled, random attention magnifies rounding.
        gain = block.self_attn.q_norm.weight
        gain.set_value(gain.get_value() / 4)
    got, want = (gradients(model, batch, recompute=x) for x in (Recompute(3, offload=True), None))
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5 * np.abs(theirs).max(), rtol=0)


def test_a_batch_with_no_labels_has_zero_gradients(plain):
    metrics, _ = gradients(plain[0], batch_of([0], 8))
    assert tuple(metrics) == (0, 0, 0)
