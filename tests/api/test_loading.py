import shutil
import subprocess
import sys

import jax
import pytest
import torch

import jgemma
from jgemma import JGemmaError
from jgemma.api.finding import Found
from jgemma.formats import checkpoint, safetensors, streaming
from tests.formats import folders
from tests.formats.folders import EMBEDDING, K_PROJ, edit_json, rewrite, save

INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(tmp_path):
    return save(tmp_path / "model")


@pytest.fixture
def sharded(tmp_path):
    return save(tmp_path / "sharded", max_shard_size="80KB")


@pytest.fixture
def no_streaming(monkeypatch):
    monkeypatch.setattr(streaming, "_assemble", lambda *_: pytest.fail("weights were read"))


def test_shards_give_the_same_weights_and_fingerprint(folder, sharded):
    assert len(list(sharded.glob("*.safetensors"))) > 2
    one, many = jgemma.load(folder), jgemma.load(str(sharded), max_length=64)
    folders.assert_same_weights(one, many)
    assert one.source.fingerprint == many.source.fingerprint
    assert (one.source.name, one.source.revision, one.source.folder) == (str(folder), None, folder)
    assert hash(one.source) == hash(jgemma.load(folder).source)


def test_fingerprint_follows_weights_and_config(folder):
    seen = {jgemma.load(folder).source.fingerprint}
    rewrite(folder, lambda t: t | {K_PROJ: t[K_PROJ] * 1.01})
    seen.add(jgemma.load(folder).source.fingerprint)
    edit_json(folder / "config.json", sliding_window=4)
    seen.add(jgemma.load(folder).source.fingerprint)
    assert len(seen) == 3


def test_reads_in_small_runs_and_compiles_nothing(folder, monkeypatch, caplog):
    whole = jgemma.load(folder, dtype="bfloat16")
    sizes, read = [], safetensors.Safetensors.read

    def spy(*args, **options):
        sizes.append((values := read(*args, **options)).size)
        return values

    monkeypatch.setattr(checkpoint, "_CHUNK_VALUES", 62)
    monkeypatch.setattr(safetensors.Safetensors, "read", spy)
    with jax.log_compiles():
        in_runs = jgemma.load(folder, dtype="bfloat16")
    assert "Compiling" not in caplog.text
    assert max(sizes) <= 250
    folders.assert_same_weights(whole, in_runs)


def test_both_multimodal_prefixes(tmp_path):
    folder = save(tmp_path, "gemma3")
    old = jgemma.load(folder)
    assert "language_model.model.norm.weight" in folders.tensors(folder)
    rewrite(folder, lambda t: {f"model.{n.replace('.model.', '.')}": x for n, x in t.items()})
    folders.assert_same_weights(old, jgemma.load(folder))
    folders.assert_same_logits(old, folders.in_transformers(folder))


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t | {"lm_head.weight": t[EMBEDDING]},
        lambda t: {"lm_head.weight" if n == EMBEDDING else n: x for n, x in t.items()},
        lambda t: {n.removeprefix("model."): x for n, x in t.items()},
        lambda t: t | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)},
    ],
)
def test_other_ways_to_store_the_same_model(folder, change):
    before = jgemma.load(folder)
    rewrite(folder, change)
    folders.assert_same_weights(before, jgemma.load(folder))


def test_a_different_head_in_a_tied_model_is_used(folder, capsys):
    rewrite(folder, lambda t: t | {"lm_head.weight": t[EMBEDDING].flip(0)})
    folders.assert_same_logits(jgemma.load(folder), folders.in_transformers(folder))
    assert "stores a different one" in capsys.readouterr().err


def test_types(folder, capsys):
    default = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    assert jgemma.load(folder).decoder.dtype == default
    model = jgemma.load(folder, dtype="float16")
    assert {leaf.dtype.name for leaf in jax.tree.leaves(model)} == {"bfloat16"}
    assert "overflow float16" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "dtype must be"),
        ({"dtype": "bf"}, "dtype must be"),
        ({"max_length": 0}, "positive whole number"),
        ({"revision": "main"}, "no revisions"),
    ],
)
def test_bad_settings(folder, no_streaming, options, message):
    with pytest.raises(JGemmaError, match=message):
        jgemma.load(folder, **options)


def test_generation_settings(folder):
    (folder / "generation_config.json").write_text('{"top_k": 7}')
    generation = jgemma.load(folder).source.generation
    assert generation == {"top_k": 7, "eos_token_id": 1}
    with pytest.raises(TypeError):
        generation["top_k"] = 1
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", eos_token_id=None)
    assert jgemma.load(folder).source.generation == {}


def test_tokenizer_is_optional(folder):
    assert jgemma.load(folder).tokenizer.has_chat
    (folder / "tokenizer.json").unlink()
    assert jgemma.load(folder).tokenizer is None
    assert Found(folder).tokenizer() is None


def test_config_and_tokenizer_need_no_weights_and_no_jax(folder):
    (folder / "model.safetensors").unlink()
    assert Found(folder, max_length=9).config.context_length == 9
    script = (
        "import sys; from jgemma.api.finding import Found\n"
        "assert Found(sys.argv[1]).config and Found(sys.argv[1]).tokenizer().has_chat\n"
        "assert 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, folder], check=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {n: x for n, x in t.items() if n != K_PROJ}, f"lacks the tensor {K_PROJ}"),
        (lambda t: t | {K_PROJ: t[K_PROJ][:8]}, r"k_proj.weight has shape \(8, 48\), not \(32, 48"),
        (lambda t: t | {K_PROJ: t[K_PROJ].to(torch.int8)}, "k_proj.weight is int8"),
        (lambda t: t | {"score.weight": t[K_PROJ]}, "unexpected tensor score.weight"),
        (lambda t: t | {"vision_tower.x": t[K_PROJ]}, "unexpected tensor vision_tower.x"),
        (lambda t: t | {"lm_head.weight": t[K_PROJ]}, "lm_head.weight has shape"),
    ],
)
def test_bad_tensors(folder, no_streaming, change, message):
    rewrite(folder, change)
    with pytest.raises(JGemmaError, match=message):
        jgemma.load(folder)


@pytest.mark.parametrize("keep", [0, 5, 100, -1])
def test_truncated_last_shard(sharded, no_streaming, keep):
    last = max(sharded.glob("*.safetensors"))
    last.write_bytes(last.read_bytes()[:keep])
    with pytest.raises(JGemmaError, match=f"{last.name} is truncated"):
        jgemma.load(sharded)


def test_missing_shard(sharded, no_streaming):
    (last := max(sharded.glob("*.safetensors"))).unlink()
    with pytest.raises(JGemmaError, match=f"lacks the shard {last.name}"):
        jgemma.load(sharded)


@pytest.mark.parametrize("absolute", [False, True])
def test_index_stays_in_its_folder(folder, sharded, absolute):
    file = str(folder / "model.safetensors") if absolute else "../model/model.safetensors"
    edit_json(sharded / INDEX, weight_map={K_PROJ: file})
    with pytest.raises(JGemmaError, match="outside its folder"):
        jgemma.load(sharded)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", INDEX])
@pytest.mark.parametrize("content", ['{"a": ', "[]"])
def test_malformed_json(sharded, no_streaming, file, content):
    (sharded / file).write_text(content)
    with pytest.raises(JGemmaError, match=f"{file}.* JSON"):
        jgemma.load(sharded)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, 'model_type is "bert", but jgemma knows only gemma'),
        ({"quantization_config": {"quant_method": "gptq"}}, "is quantised"),
    ],
)
def test_unsupported_configs(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(JGemmaError, match=message):
        jgemma.load(folder)


def test_pickles_only(folder):
    shutil.move(folder / "model.safetensors", folder / "pytorch_model.bin")
    with pytest.raises(JGemmaError, match=r"only as pickles \(pytorch_model.bin"):
        jgemma.load(folder)


def test_wrong_paths(folder):
    for source, message in {
        str(folder) + "x": "There is no folder",
        "./runs/none": "There is no folder",
        folder / "config.json": "is a file",
        folder.parent: "has no config.json",
        None: "hub id or a folder",
    }.items():
        with pytest.raises(JGemmaError, match=message):
            jgemma.load(source)


def test_a_broken_tokenizer_is_an_error(folder):
    (folder / "tokenizer_config.json").write_text("{")
    with pytest.raises(JGemmaError, match=r"tokenizer_config\.json is not valid JSON"):
        jgemma.load(folder)
