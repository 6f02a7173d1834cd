"""What is trained, how, and how a run is watched."""

import math

import gguf
import numpy as np
import optax
import peft
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import jgemma
from jgemma import JGemmaError, lora
from jgemma.config.extension import extended
from jgemma.formats import factors
from jgemma.formats.run import read_metrics
from jgemma.ops.quantized import dense, quantize
from jgemma.train.preparing import prepared
from jgemma.train.schedule import Schedule
from jgemma.train.settings import Settings
from jgemma.train.starts import started
from tests.api.test_finetuning import ROWS, logged
from tests.formats import folders

QUICK = {"targets": "v_proj", "learning_rate": 0.01}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return jgemma.load(folders.save(tmp_path_factory.mktemp("base")), dtype="float32")


def adapters(model, **settings):
    return factors.extract(prepared(model.decoder, Settings.checked(**settings)))


def test_choosing_and_scaling_adapters(model):
    assert list(adapters(model, targets="up_proj", last_layers=1)) == ["layers.1.mlp.up_proj"]
    assert len(adapters(model, targets=r".*\.[qk]_proj", layers="0")) == 2
    a, _, alpha, _ = adapters(model, rank=16, alpha=8, rslora=True, init="gaussian")[
        "layers.0.mlp.up_proj"
    ]
    assert (alpha / 16, a.std()) == (8 / math.sqrt(16), pytest.approx(1 / 16, rel=0.1))
    for settings, cause in (({"layers": [2]}, "Layer 2"), ({"modules": "neck"}, "neck")):
        with pytest.raises(JGemmaError, match=cause):
            adapters(model, **settings)


@pytest.mark.parametrize(
    ("modules", "tied"), [("lm_head,norm", False), ("lm_head,embed_tokens", True)]
)
def test_modules_train_at_their_own_rate_and_export(model, modules, tied, tmp_path):
    settings = {"modules": modules, "modules_learning_rate": 0.002, "steps": 1, "warmup": 0}
    tuned = jgemma.finetune(model, ROWS, out=tmp_path / "run", **settings, **QUICK)
    assert np.abs(tuned.decoder.head - model.decoder.head).max() == pytest.approx(0.002, rel=1e-3)
    theirs = folders.in_transformers(jgemma.export(jgemma.load(tmp_path / "run"), tmp_path / "hf"))
    assert theirs.config.tie_word_embeddings is tied
    folders.assert_same_logits(tuned, theirs)


def test_dropout_varies_by_step_and_is_off_afterwards(model, tmp_path):
    start = folders.tuned(model, size=0.5, targets=["v_proj"])
    tuned = jgemma.finetune(start, ROWS[:1], out=tmp_path, steps=3, dropout=0.5, learning_rate=0)
    assert len(set(logged(tmp_path, "loss"))) == 3
    assert jgemma.evaluate(tuned, ROWS[:1]) == jgemma.evaluate(start, ROWS[:1])


def test_the_best_step_is_kept_and_patience_stops_the_run(model, tmp_path):
    seen, scores = [], iter([1, 3, 2, 3, 9])

    def metrics(now):
        seen.append(now)
        return {"skill": next(scores)}

    settings = {"steps": 40, "eval_share": 0.2, "eval_every": 2, "keep": 1, "metrics": metrics}
    settings |= {"keep_best": True, "best_by": "skill", "patience": 2} | QUICK
    tuned = jgemma.finetune(model, ROWS, out=tmp_path, **settings)
    assert [x["step"] for x in read_metrics(tmp_path) if "eval_loss" in x] == [2, 4, 6, 8]
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["4", "8"]
    for same in (
        tuned,
        jgemma.load(tmp_path),
        jgemma.finetune(model, ROWS, out=tmp_path, **settings),
    ):
        folders.assert_same_weights(same, seen[1])


def test_an_optimiser_that_needs_the_loss_is_refused(model, tmp_path):
    with pytest.raises(JGemmaError, match="also needs the loss"):
        jgemma.finetune(model, ROWS, out=tmp_path, optimizer="lbfgs", **QUICK)


def test_another_optimiser_and_a_callback_that_stops(model, tmp_path):
    options = {"optimizer": optax.lion, "callbacks": [lambda metrics: metrics["step"] == 2]}
    tuned = jgemma.finetune(
        model,
        ROWS,
        out=tmp_path,
        steps=9,
        schedule="constant",
        tensorboard=True,
        **options,
        **QUICK,
    )
    b = factors.extract(tuned.decoder)["layers.0.self_attn.v_proj"].b
    assert np.abs(b).max() == pytest.approx(0.01 * len(logged(tmp_path, "step")))
    assert len(logged(tmp_path, "step")) == 3  # One step is always under way.
    events = EventAccumulator(str(tmp_path / "tensorboard"), tensor_size_guidance={"scalars": 9})
    shown = [(x.step, *x.tensor_proto.float_val) for x in events.Reload().Tensors("loss")]
    assert shown == logged(tmp_path, "step", "loss")


def test_the_cosine_schedule_is_optaxs():
    want = optax.cosine_decay_schedule(1.0, 10)(np.arange(10))
    np.testing.assert_allclose(
        [Schedule(1, 8, 10, 0, 1.0, "cosine").learning_rate(n) for n in range(1, 11)],
        want,
        atol=1e-6,
    )


@pytest.mark.parametrize("kind", ["int4", "int8", "fp8"])
def test_qat_trains_and_exports_the_same_rounded_weights(model, kind, tmp_path):
    settings = {"qat": kind, "steps": 4, "eval_data": ROWS[:1], "eval_every": 3} | QUICK
    settings["targets"] = "o_proj"  # Its rows are whole blocks of Q4_0.
    tuned = jgemma.finetune(model, ROWS[:1], out=tmp_path / "run", **settings)
    log = read_metrics(tmp_path / "run")
    assert log[3]["loss"] == pytest.approx(log[2]["eval_loss"], abs=1e-5)
    assert log[3]["loss"] < log[0]["loss"] - 0.05
    out = jgemma.export(jgemma.load(tmp_path / "run"), tmp_path / "hf")
    folders.assert_same_logits(tuned, folders.in_transformers(out))
    weight = folders.tensors(out)["model.layers.0.self_attn.o_proj.weight"].numpy()
    if kind == "int4":
        codes = gguf.quantize(weight, gguf.GGMLQuantizationType.Q4_0)
        again = gguf.dequantize(codes, gguf.GGMLQuantizationType.Q4_0)
        np.testing.assert_array_equal(again, weight)
    elif kind == "int8":
        codes = 127 * weight / np.abs(weight).max(1, keepdims=True)
        np.testing.assert_allclose(codes, codes.round(), atol=1e-6, rtol=2**-7)
    else:
        np.testing.assert_array_equal(dense(quantize(weight, "fp8")), weight)


def test_pissa_starts_as_pefts_and_exports_as_a_plain_adapter(model, tmp_path):
    settings = {"init": "pissa", "rank": 4, "alpha": 8, "steps": 3, "weight_decay": 0.1} | QUICK
    tuned = jgemma.finetune(model, ROWS[:1], out=tmp_path / "run", **settings)
    assert logged(tmp_path / "run", "loss")[0][0] == pytest.approx(
        jgemma.evaluate(model, ROWS[:1])["loss"], abs=1e-5
    )
    config = peft.LoraConfig(
        r=4, lora_alpha=8, init_lora_weights="pissa", target_modules=["v_proj"]
    )
    theirs = peft.get_peft_model(folders.in_transformers(model.source.folder), config)
    start = theirs.model.model.layers[0].self_attn.v_proj.get_delta_weight("default").detach()
    a, b, alpha, _ = factors.extract(tuned.decoder)["layers.0.self_attn.v_proj"]
    np.testing.assert_allclose(-alpha / 8 * b[:, 4:] @ a[4:], start, atol=1e-4)
    assert np.abs(a[:4] - a[4:]).max() > 0.01
    out = jgemma.export(tuned, tmp_path / "adapter", format="peft")
    base = folders.in_transformers(model.source.folder)
    folders.assert_same_logits(tuned, peft.PeftModel.from_pretrained(base, out))


def test_loftq_is_the_best_repair_of_its_rank(model):
    rounded = jgemma.load(model.source.folder, quantize="nf4")
    fresh = prepared(rounded.decoder, Settings.checked(targets="down_proj", init="loftq"))

    def weight(decoder):
        return np.squeeze(dense(decoder.layers[0].mlp.down.weight.get_value()))

    error = weight(model.decoder) - weight(rounded.decoder)
    left = weight(model.decoder) - weight(lora.fold(started(fresh, "loftq", rounded.source)))
    least = np.linalg.norm(np.linalg.svd(error, compute_uv=False)[16:])
    assert np.linalg.norm(left) == pytest.approx(least, rel=1e-3)
    with pytest.raises(JGemmaError, match="with quantize"):
        started(fresh, "loftq", model.source)


@pytest.mark.parametrize("family", ["gemma2", "gemma3"])
def test_a_longer_context_is_in_the_run_and_the_export(family, tmp_path, capsys):
    base = folders.save(tmp_path / "base", family)
    usual = jgemma.load(base)
    length = 4 * usual.config.context_length
    longer = jgemma.load(base, max_length=length)
    assert "Stretching RoPE" in capsys.readouterr().err
    assert np.abs(longer(folders.IDS) - usual(folders.IDS)).max() > 1e-3
    tuned = jgemma.finetune(longer, [{"tokens": [5, 6, 7]}], out=tmp_path / "run", **QUICK)
    out = jgemma.export(jgemma.load(tmp_path / "run"), tmp_path / "hf")
    folders.assert_same_logits(tuned, folders.in_transformers(out))
    assert jgemma.load(out).config.context_length == length
    with pytest.raises(JGemmaError, match="stretched"):
        jgemma.export(tuned, tmp_path / "adapter", format="peft")


def test_scaling_that_is_not_linear_is_not_stretched():
    rope = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 1024}
    with pytest.raises(JGemmaError, match=r"RoPE \(yarn\) cannot"):
        extended({"model_type": "llama", "rope_scaling": rope}, 8192)
