import jax
import numpy as np
import pytest

from jgemma import JGemmaError, Model, lora
from tests import tiny
from tests.formats.folders import IDS, tuned


@pytest.fixture(scope="module")
def model():
    return Model(tiny.decoder("gemma2"))


def test_new_adapters_change_nothing_and_leave_the_model_as_it_was(model):
    adapted = lora.add(model, rank=3, targets=["k_proj", "layers.1.mlp.up_proj"])
    assert len(jax.tree.leaves(lora.split(adapted)[0])) == 6
    assert not jax.tree.leaves(lora.split(model)[0])
    np.testing.assert_allclose(adapted(IDS), model(IDS), atol=1e-6)


def test_splitting_stacking_and_folding_keep_the_logits(model):
    adapted = tuned(model)
    want = adapted(IDS)
    assert np.abs(want - model(IDS)).max() > 0.01
    for same in (lora.merge(*lora.split(adapted)), lora.Stacked.of(adapted).unstack()):
        np.testing.assert_array_equal(same(IDS), want)
    np.testing.assert_allclose(lora.fold(adapted)(IDS), want, atol=1e-5)


def test_refusals(model):
    with pytest.raises(JGemmaError, match=r"'query'.*q_proj"):
        lora.add(model, targets=["query"])
    with pytest.raises(JGemmaError, match="already has adapters"):
        lora.add(lora.add(model))
