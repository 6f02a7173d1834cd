"""A run folder: `run.json`, `metrics.jsonl`, `loss.svg` and `checkpoints/STEP/`.

A checkpoint holds `adapters`, stacked as `run.json` lists them, and `optimizer`.
"""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jgemma.errors import JGemmaError
from jgemma.formats.location import ADAPTER_CONFIG, CONFIG, RUN_MANIFEST, Location
from jgemma.text.files import read_json

if TYPE_CHECKING:
    from jgemma.formats.factors import Factors

MANIFEST = RUN_MANIFEST
METRICS = "metrics.jsonl"
PLOT = "loss.svg"
CHECKPOINTS = "checkpoints"
VERSION = 1


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest = read_json(folder / MANIFEST)
    if manifest.get("version") != VERSION:
        raise JGemmaError(
            f"{folder} is a run folder of version {manifest.get('version')}, and this jgemma "
            f"reads version {VERSION}. Upgrade jgemma."
        )
    return manifest


def is_run(location: Location) -> bool:
    return MANIFEST in location.files and not location.files & {CONFIG, ADAPTER_CONFIG}


def read_base(folder: Path) -> dict[str, Any]:
    """The `name`, `revision`, `fingerprint` and `quantize` of the model that the run began from."""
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


def last_step(folder: Path) -> int:
    """That of the newest checkpoint, or 0. Orbax gives one its plain name once it is whole."""
    names = (path.name for path in (folder / CHECKPOINTS).glob("*"))
    return max((int(name) for name in names if name.isdecimal()), default=0)


def last_metrics(folder: Path) -> dict[str, float]:
    return json.loads((folder / METRICS).read_bytes().splitlines()[-1])


def read_checkpoint(folder: Path, part: str) -> Any:
    """One part of the newest checkpoint, in host memory."""
    from orbax.checkpoint import v1 as ocp  # Slow to import.

    if not (step := last_step(folder)):
        raise JGemmaError(f"The run in {folder} has no checkpoint yet. Run its command again.")
    path = folder.resolve() / CHECKPOINTS / str(step)
    with _reading(path):
        return ocp.load_checkpointables(path, {part: None})[part]


def read_adapters(folder: Path) -> dict[str, "Factors"]:
    from jgemma.formats.factors import Factors

    layout, stacks = read_manifest(folder)["adapters"], read_checkpoint(folder, "adapters")
    with _reading(folder):
        return {
            name: Factors(stacks[key]["a"][index], stacks[key]["b"][index], alpha)
            for key, members in layout.items()
            for index, (name, alpha) in enumerate(members.items())
        }


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, LookupError) as error:
        raise JGemmaError(
            f"{path} is incomplete or damaged ({str(error)[:200]}). Copy it again, or remove the "
            "newest checkpoint to use the one before."
        ) from error
