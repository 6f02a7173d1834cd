import peft
import pytest
import torch

import jgemma
from jgemma import JGemmaError, lora
from tests import tiny
from tests.formats import folders
from tests.text.tiny import write_tokenizer

WEIGHTS = "adapter_model.safetensors"


def in_peft(base, adapter):
    model = peft.PeftModel.from_pretrained(folders.in_transformers(base), adapter)
    assert peft.get_peft_model_state_dict(model).keys() == folders.tensors(adapter).keys()
    return model


def made_by_peft(base, out, towers=False, **options):
    options = {"r": 4, "lora_alpha": 10, "target_modules": ["k_proj", "up_proj"]} | options
    model = peft.get_peft_model(folders.in_transformers(base), peft.LoraConfig(**options))
    for name, weight in model.named_parameters():
        if "lora_B" in name and (towers or "tower" not in name):
            torch.nn.init.normal_(weight, std=0.05)
    model.save_pretrained(out)
    return model.eval()


@pytest.fixture
def base(tmp_path):
    return folders.save(tmp_path / "base")


@pytest.fixture
def adapter(base, tmp_path):
    return jgemma.export(folders.tuned(jgemma.load(base)), tmp_path / "adapter", format="peft")


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_export_gives_our_logits_in_peft(tmp_path, family):
    base = folders.save(tmp_path / "base", family)
    model = folders.tuned(jgemma.load(base))
    out = jgemma.export(model, tmp_path / "out", format="peft")
    folders.assert_same_logits(model, in_peft(base, out))
    folders.assert_same_weights(model, jgemma.load(out))


def test_mixed_ranks_and_alphas_in_some_layers(base, tmp_path):
    plain, adapters = jgemma.load(base), {}
    for target, rank, alpha in [("k_proj", 4, 10), ("1.self_attn.v_proj", 2, 2.5)]:
        one = folders.tuned(plain, rank=rank, alpha=alpha, targets=[target])
        adapters |= {n: x.adapters[p] for n, x, p in lora.projections(one) if p in x.adapters}
    model = lora.attach(plain, adapters)
    out = jgemma.export(model, tmp_path / "out", format="peft")
    folders.assert_same_logits(model, in_peft(base, out))
    folders.assert_same_logits(jgemma.load(base, adapter=out), in_peft(base, out))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma3", {}),
        ("gemma2", {"use_dora": True}),
        (
            "llama",
            {
                "use_rslora": True,
                "rank_pattern": {"up_proj": 2},
                "alpha_pattern": {r"layers\.1\..*k_proj": 3},
            },
        ),
    ],
)
def test_adapters_made_by_peft(tmp_path, family, options):
    theirs = made_by_peft(folders.save(tmp_path / "base", family), tmp_path / "out", **options)
    folders.assert_same_logits(jgemma.load(tmp_path / "out"), theirs)


def test_the_adapters_own_tokenizer_is_used_and_kept(adapter, tmp_path):
    write_tokenizer(adapter, extra_control=["<tool>"])
    model = jgemma.load(adapter)
    assert len(model.tokenizer.encode("<tool>")) == 2
    assert "<tool>" in (jgemma.export(model, tmp_path / "out") / "tokenizer.json").read_text()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "lacks.*lora_magnitude_vector"),
        ({"lora_bias": True}, "lora_bias is"),
        ({"peft_type": "IA3"}, "peft_type is"),
        ({"modules_to_save": ["lm_head"]}, "lacks the tensors of lm_head"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is"),
        ({"not_invented_yet": 2}, "not_invented_yet is"),
        ({"r": 8}, "rank 8"),
        ({"lora_alpha": "big"}, "must be a number"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern must"),
        ({"base_model_name_or_path": None}, "does not name its base"),
        ({"base_model_name_or_path": "./gone"}, "Cannot find the base"),
    ],
)
def test_bad_configs(adapter, changes, message):
    folders.edit_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(JGemmaError, match=message):
        jgemma.load(adapter)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {n.replace("layers", "h"): x for n, x in t.items()}, "matches no"),
        (lambda t: t | {"base_model.model.lm_head.weight": torch.ones(1)}, "lm_head.* matches no"),
        (lambda t: {n: x for n, x in t.items() if "v_proj.lora_B" not in n}, "lacks.*lora_B"),
        (lambda t: {n: x[:4] for n, x in t.items()}, "has shapes"),
        (lambda t: {}, "no adapter for any"),
    ],
)
def test_bad_tensors(adapter, change, message):
    folders.rewrite(adapter, change, WEIGHTS)
    with pytest.raises(JGemmaError, match=message):
        jgemma.load(adapter)


def test_wrong_folders(base, adapter):
    with pytest.raises(JGemmaError, match="not a PEFT adapter"):
        jgemma.load(base, adapter=base)
    with pytest.raises(JGemmaError, match="an adapter itself"):
        jgemma.load(adapter, adapter=adapter)
    (adapter / WEIGHTS).rename(adapter / "adapter_model.bin")
    with pytest.raises(JGemmaError, match="only as pickles"):
        jgemma.load(adapter)
