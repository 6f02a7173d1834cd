"""A run folder: `run.json`, `metrics.jsonl`, `loss.svg` and `checkpoints/STEP/`.

A checkpoint holds `adapters`, stacked as `run.json` lists them; `weights`, the base weights that
were trained, by their paths in the decoder; `classifier`; and `optimizer`. An empty
part is left out.
"""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jgemma.errors import JGemmaError
from jgemma.folders import cache_folder, prune
from jgemma.formats import buckets, staging
from jgemma.formats.location import ADAPTER_CONFIG, CONFIG, RUN_MANIFEST, Location
from jgemma.text.files import FILES, read_json

if TYPE_CHECKING:
    from jgemma.formats.factors import Factors
    from jgemma.modules import Decoder

MANIFEST = RUN_MANIFEST
METRICS = "metrics.jsonl"
PLOT = "loss.svg"
CHECKPOINTS = "checkpoints"
VERSION = 1
_DOWNLOADS_BYTES = 20 * 2**30


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest = read_json(folder / MANIFEST)
    if manifest.get("version") != VERSION:
        raise JGemmaError(
            f"{folder} is a run folder of version {manifest.get('version')}, and this jgemma "
            f"reads version {VERSION}. Upgrade jgemma."
        )
    return manifest


def downloaded(address: str) -> Path:
    """A run in a bucket as a local folder, with only the checkpoint that stands for it."""
    remote = buckets.folder_at(address)
    with _reading(remote):
        if not (remote / MANIFEST).exists():
            raise JGemmaError(f"{address} holds no run. Only run folders are read from a bucket.")
        files = {
            x.name: x.read_bytes()
            for x in remote.iterdir()
            if x.name in (MANIFEST, METRICS, *FILES)
        }
        step = f"{CHECKPOINTS}/{chosen_step(remote)}"
        folder = (
            cache_folder("runs") / hashlib.sha256(repr((address, step, files)).encode()).hexdigest()
        )
        if not folder.exists():
            with staging.staged(folder, overwrite=True) as new:
                for name, contents in files.items():
                    (new / name).write_bytes(contents)
                _copy(remote / step, new / step)
            prune(folder.parent, _DOWNLOADS_BYTES)
    return folder


def _copy(source: Any, target: Path) -> None:
    if source.is_dir():
        target.mkdir(parents=True, exist_ok=True)
        for child in (x for x in source.iterdir() if x != source):
            _copy(child, target / child.name)
    elif source.exists():
        with source.open("rb") as remote, target.open("wb") as local:
            shutil.copyfileobj(remote, local, 2**24)


def is_run(location: Location) -> bool:
    return MANIFEST in location.files and not location.files & {CONFIG, ADAPTER_CONFIG}


def read_base(folder: Path) -> dict[str, Any]:
    """Fields of the `Source` of the model that the run began from."""
    base = read_manifest(folder)["base"]
    if base["fingerprint"] is None:
        raise JGemmaError(
            f"The run in {folder} began from weights that were made or changed in memory, so it "
            "cannot be loaded. Give the same model to finetune again, and export the result."
        )
    return base


def check_base(folder: Path, name: str, fingerprint: str) -> None:
    base = read_base(folder)
    if base["fingerprint"] != fingerprint:
        raise JGemmaError(
            f"The run in {folder} was trained on other weights than those now in {name}. Its base "
            f"was {base['name']}; name a copy with jgemma.load(BASE, adapter={str(folder)!r})."
        )


def saved_steps(folder: Path) -> list[int]:
    """Those of the checkpoints that are whole. On a disk, only such a one has its plain name."""
    named = [path for path in (folder / CHECKPOINTS).glob("*") if path.name.isdecimal()]
    whole = (x for x in named if not buckets.is_remote(folder) or (x / buckets.WHOLE).exists())
    return sorted(int(path.name) for path in whole)


def last_step(folder: Path) -> int:
    return max(saved_steps(folder), default=0)


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """A line that a crash cut short is left out."""
    with _reading(folder / METRICS):
        return list(map(json.loads, (folder / METRICS).read_bytes().split(b"\n")[:-1]))


def best_step(exams: Sequence[Mapping[str, Any]], name: str) -> int | None:
    """The first with the best `name`: the least of a loss or error, and otherwise the most."""
    sign = 1 if any(word in name for word in ("loss", "perplexity", "error")) else -1
    return min(exams, key=lambda exam: sign * exam[name])["step"] if exams else None


def chosen_step(folder: Path) -> int:
    """The checkpoint that stands for the run: the best if it keeps that, or else the newest."""
    last, name = last_step(folder), read_manifest(folder)["best_by"]
    exams = [x for x in read_metrics(folder)[:last] if name in x] if name and last else []
    return (name and best_step(exams, name)) or last


def read_classifier(folder: Path, size: int) -> tuple[list[str], np.ndarray] | None:
    if not (labels := read_manifest(folder)["labels"]):
        return None
    like = {"weight": np.empty((len(labels), size), np.float32)}
    return labels, read_checkpoint(folder, chosen_step(folder), "classifier", like)["weight"]


def read_checkpoint(folder: Path, step: int, part: str, like: Any) -> Any:
    """One part of a checkpoint, with the shapes, types and shardings of `like`."""
    from orbax.checkpoint import v1 as ocp  # Slow to import.

    if not step:
        raise JGemmaError(f"The run in {folder} has no checkpoint yet. Run its command again.")
    path = buckets.folder_at(folder) / CHECKPOINTS / str(step)
    with _reading(path):
        return ocp.load_checkpointables(path, {part: like})[part]


def read_adapters(folder: Path) -> dict[str, "Factors"]:
    from jgemma.formats.factors import Factors

    layout = read_manifest(folder)["adapters"]
    on_host = {key: _empty_stacks(key, len(members)) for key, members in layout.items()}
    stacks = read_checkpoint(folder, chosen_step(folder), "adapters", on_host) if layout else {}
    with _reading(folder):
        return {
            name: Factors(alpha=alpha, **{half: x[index] for half, x in stacks[key].items()})
            for key, members in layout.items()
            for index, (name, alpha) in enumerate(members.items())
        }


def _empty_stacks(key: str, count: int) -> dict[str, np.ndarray]:
    """A stack's key ends in its outputs, rank and inputs."""
    outputs, rank, inputs = map(int, key.rpartition("_")[2].split("x"))
    shapes = {"a": (count, rank, inputs), "b": (count, outputs, rank)}
    shapes |= {"magnitude": (count, outputs)} if key.startswith("dora_") else {}  # type: ignore[dict-item]
    return {half: np.empty(shape, np.float32) for half, shape in shapes.items()}


def with_trained_weights(folder: Path, decoder: "Decoder") -> "Decoder":
    import jax

    from jgemma import lora
    from jgemma.modules import layout

    if not (trained := read_manifest(folder)["weights"]):
        return decoder
    if "lm_head" in trained and decoder.lm_head is None:
        decoder = lora.untie(decoder)
    decoder = lora.unfreeze(decoder, set(trained).__contains__)
    variables = {name: x for name, x in lora.base_weights(decoder).items() if name in trained}
    like = {
        name: jax.ShapeDtypeStruct(x.shape, "float32", sharding=layout.shardings(x, decoder.mesh))
        for name, x in variables.items()
    }
    for name, value in read_checkpoint(folder, chosen_step(folder), "weights", like).items():
        variables[name].set_value(value)
    return decoder


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, LookupError) as error:
        cause: BaseException = error
        while cause.__cause__:  # Orbax wraps a read that fails in errors that do not say why.
            cause = cause.__cause__
        raise JGemmaError(
            f"{path} is incomplete or damaged ({str(cause)[:200]}). Copy it again, or remove the "
            "newest checkpoint to use the one before."
        ) from error
