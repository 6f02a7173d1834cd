"""Loading from a stand-in for the Hub's client."""

import shutil
from types import SimpleNamespace
from unittest.mock import MagicMock

import huggingface_hub
import pytest
from huggingface_hub import errors

import jgemma
from jgemma import JGemmaError
from jgemma.api.finding import Found
from tests.formats import folders

COMMIT = "c" * 40


class Hub:
    def __init__(self, root):
        self.remote = folders.save(root / "remote", max_shard_size="80KB")
        self.cache = root / "snapshots" / COMMIT
        self.cache.mkdir(parents=True)
        self.downloads, self.listing_error, self.download_error = [], None, None

    def model_info(self, name, **_):
        if self.listing_error:
            raise self.listing_error
        files = (path.relative_to(self.remote).as_posix() for path in self.remote.rglob("*.*"))
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=file) for file in files])

    def hf_hub_download(self, name, file, revision, token):
        if self.download_error:
            raise self.download_error
        self.downloads.append((file, revision, token))
        return shutil.copy(self.remote / file, self.cache)

    def try_to_load_from_cache(self, name, file, revision):
        return str(self.cache / file) if (self.cache / file).exists() else None


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)
    for name in ("model_info", "hf_hub_download", "try_to_load_from_cache"):
        monkeypatch.setattr(huggingface_hub, name, getattr(hub, name))
    return hub


def test_downloads_only_what_is_needed_from_one_commit(hub):
    needed = {path.name for path in hub.remote.iterdir()}
    (hub.remote / "original").mkdir()
    for extra in ("a.bin", "a.gguf", "a.onnx", "a.py", "original/model.safetensors"):
        (hub.remote / extra).touch()
    source = jgemma.load("org/tiny", revision="v1", token="key").source
    assert hub.downloads[0] == ("config.json", "v1", "key")
    assert sorted(hub.downloads[1:]) == [
        (f, COMMIT, "key") for f in sorted(needed - {"config.json"})
    ]
    assert (source.name, source.revision, source.folder) == ("org/tiny", COMMIT, hub.cache)


def test_config_and_tokenizer_download_no_weights(hub):
    assert Found("org/tiny").config.family == "gemma2"
    assert Found("org/tiny").tokenizer().has_chat
    assert not list(hub.cache.glob("model*"))


def test_unknown_architecture_fails_before_the_download(hub):
    folders.edit_json(hub.remote / "config.json", model_type="bert")
    with pytest.raises(JGemmaError, match="bert"):
        jgemma.load("org/tiny")
    assert [file for file, *_ in hub.downloads] == ["config.json"]


def test_offline(hub):
    offline = errors.OfflineModeIsEnabled("offline")
    hub.listing_error = offline
    with pytest.raises(JGemmaError, match=r"could not be downloaded.*\n.*connection"):
        jgemma.load("org/tiny")
    hub.listing_error = None
    online = jgemma.load("org/tiny")
    hub.listing_error = hub.download_error = offline
    assert jgemma.load("org/tiny").source == online.source
    max(hub.cache.glob("*.safetensors")).unlink()
    with pytest.raises(JGemmaError, match="Connect once"):
        jgemma.load("org/tiny")


@pytest.mark.parametrize(
    ("stage", "error", "message"),
    [
        ("download_error", errors.GatedRepoError, "Accept its licence at .*org/tiny"),
        ("listing_error", errors.RepositoryNotFoundError, "neither a folder here nor a model"),
        ("listing_error", errors.RevisionNotFoundError, "no revision 'v9'"),
    ],
)
def test_refusals(hub, stage, error, message):
    setattr(hub, stage, error("no", response=MagicMock()))
    with pytest.raises(JGemmaError, match=message):
        jgemma.load("org/tiny", revision="v9")


def test_an_adapter_pins_its_base(hub, tmp_path):
    model = folders.tuned(jgemma.load("org/tiny"))
    orbax = jgemma.export(model, tmp_path / "orbax", format="orbax")
    adapter = jgemma.export(jgemma.load(orbax), tmp_path / "adapter", format="peft")
    hub.downloads.clear()
    again = jgemma.load(adapter)
    assert again.source.name == "org/tiny"
    assert hub.downloads == [("config.json", COMMIT, None)]
    folders.assert_same_weights(model, again)
