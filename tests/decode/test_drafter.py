"""Gemma 4's drafter, against transformers."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

import jgemma
from jgemma import JGemmaError
from jgemma.attention.cache import KVCache
from jgemma.decode import drafting
from tests import tiny
from tests.decode.checks import gemma2, ids
from tests.formats import folders


@pytest.fixture(scope="module")
def drafter(tmp_path_factory):
    text = tiny.GEMMA4 | {"hidden_size": 32, "layer_types": ["sliding_attention", "full_attention"]}
    text |= {
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "num_kv_shared_layers": 2,
    }
    clusters = {
        "use_ordered_embeddings": True,
        "num_centroids": 20,
        "centroid_intermediate_top_k": 3,
    }
    config = transformers.Gemma4AssistantConfig(
        text_config=text, backbone_hidden_size=48, **clusters
    )
    torch.manual_seed(0)
    theirs = transformers.Gemma4AssistantForCausalLM(config).eval().requires_grad_(False)
    for name, weight in theirs.state_dict().items():
        if name.endswith("token_ordering"):
            weight.copy_(torch.randperm(400))
        else:
            weight.normal_(float("norm" in name or "scal" in name), 0.15)
    theirs.save_pretrained(folder := tmp_path_factory.mktemp("drafter"))
    return jgemma.load(folder, dtype="float32"), theirs


def test_its_logits_and_hidden_state(drafter):
    ours, theirs = drafter
    embedded, hidden = torch.randn(2, 1, 48)
    kinds = {"sliding_attention": 16, "full_attention": 32}
    lent = {kind: tuple(torch.randn(2, 1, 2, 7, size)) for kind, size in kinds.items()}
    inputs = torch.cat([embedded, hidden], -1)[None]
    want = theirs(inputs_embeds=inputs, position_ids=torch.tensor([[7]]), shared_kv_states=lent)
    room = [(0, 0), (0, 0), (0, 121), (0, 0)]
    caches = [
        KVCache(*(jnp.pad(x.numpy(), room, constant_values=9) for x in pair), None)
        for pair in lent.values()
    ]
    logits, state = drafting.drafted(
        ours.decoder, embedded.numpy(), hidden.numpy(), jnp.array([7]), caches
    )
    scored = np.isfinite(logits)
    np.testing.assert_array_equal(scored, want.logits[0] > want.logits.min())
    np.testing.assert_allclose(
        logits[scored], want.logits[0].numpy()[np.asarray(scored)], atol=1e-4
    )
    np.testing.assert_allclose(state, want.last_hidden_state[0], atol=1e-4)


def test_replies_are_unchanged_with_it_or_with_embeddings_on_the_host(drafter, tmp_path):
    folder, prompts = folders.save(tmp_path, "gemma4_text"), [ids(3), ids(20)]
    model, offloaded = (jgemma.load(folder, dtype="float32", offload=x) for x in (False, True))
    assert offloaded.decoder.tables[0].sharding.memory_kind == "pinned_host"
    want = jgemma.generate(model, prompts, max_new_tokens=14)
    assert jgemma.generate(offloaded, prompts, max_new_tokens=14, draft=drafter[0]) == want
    with pytest.raises(JGemmaError, match="made for another model"):
        jgemma.generate(gemma2(), prompts, draft=drafter[0])
    with pytest.raises(JGemmaError, match="cannot generate alone"):
        jgemma.generate(drafter[0], prompts)
