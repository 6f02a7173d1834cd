"""A run folder while it is being written: its lock, its log and its checkpoints."""

import contextlib
import json
import shutil
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import filelock
import jax

from jgemma.errors import JGemmaError
from jgemma.formats import run as stored
from jgemma.train.plot import loss_plot
from jgemma.train.settings import Settings

_LOCK = ".lock"
_DRAFT = f".{stored.MANIFEST}.partial"
# Settings that may differ when a run goes on.
_ADJUSTABLE = ("epochs", "steps", "save_every", "keep", "memory_limit")


class Run:
    def __init__(self, folder: Path, settings: Settings, saver: ThreadPoolExecutor):
        self.folder = folder
        self.save_every = settings.save_every
        self.last_step = stored.last_step(folder)
        self.manifest = stored.read_manifest(folder) if self.last_step else None
        """That of the run so far, if it got as far as a checkpoint."""
        self._keep = settings.keep
        self._losses: list[float] = []
        self._saver = saver
        self._saving: Future[Any] = saver.submit(_orbax)  # Imported while the step compiles.

    def check_continues(self, manifest: Mapping[str, Any]) -> None:
        """Refuse to mix another model, other data or other settings into this run."""
        if self.manifest is None:
            return
        before, now = _identity(self.manifest), _identity(manifest)
        for name in now:
            if before.get(name, now[name]) != now[name]:
                change = f"{name}={before[name]!r}, not {now[name]!r}"
                raise JGemmaError(
                    f"{self.folder} holds a run with "
                    f"{change if name in manifest['settings'] else name}. "
                    "To go on with it, give what it began with; otherwise choose another folder."
                )

    def begin(self, manifest: Mapping[str, Any]) -> None:
        """Record the run, and forget the logged steps that no checkpoint holds."""
        (self.folder / _DRAFT).write_text(json.dumps(manifest, indent=1) + "\n")
        (self.folder / _DRAFT).replace(self.folder / stored.MANIFEST)
        with (self.folder / stored.METRICS).open("a+b") as file:
            file.seek(0)
            lines = file.readlines()[: self.last_step]
            file.truncate(sum(map(len, lines)))
        self._losses = [json.loads(line)["loss"] for line in lines]

    def log(self, **metrics: float) -> None:
        self._losses.append(metrics["loss"])
        with (self.folder / stored.METRICS).open("a") as file:
            file.write(json.dumps(metrics) + "\n")

    def save(self, step: int, trainable: Any, state: Any, *, wait: bool) -> None:
        """Training goes on as soon as the arrays are in host memory."""
        parts = {"adapters": trainable.to_pure_dict()["stacks"], "optimizer": _by_index(state)}
        self._saving.result()
        self._saving = self._saver.submit(
            self._write, step, jax.tree.map(lambda x: x.copy(), jax.device_get(parts))
        )
        if wait:
            self._saving.result()

    def restore(self, trainable: Any, state: Any) -> tuple[Any, Any]:
        """The newest checkpoint's values, in trees like these."""
        self._saving.result()
        adapters = stored.read_checkpoint(self.folder, "adapters")
        optimizer = stored.read_checkpoint(self.folder, "optimizer")
        leaves = jax.tree.leaves(adapters) + jax.tree.leaves(optimizer)
        return jax.tree.unflatten(jax.tree.structure((trainable, state)), leaves)

    def describe_saved(self) -> str:
        self._saving.exception()
        step = stored.last_step(self.folder)
        return f"Step {step} is saved in {self.folder}." if step else "Nothing was saved."

    def _write(self, step: int, parts: Mapping[str, Any]) -> None:
        home = self.folder / stored.CHECKPOINTS
        try:
            _orbax().save_checkpointables(home / str(step), parts)
        except ValueError as error:  # How Orbax's storage layer reports a full disk.
            raise OSError(str(error)[:200]) from error
        steps = sorted(int(path.name) for path in home.iterdir() if path.name.isdecimal())
        for path in set(home.iterdir()) - {home / str(kept) for kept in steps[-self._keep :]}:
            if path.name.partition(".")[0].isdecimal():  # Old, or cut short by a crash.
                shutil.rmtree(path)
        (self.folder / stored.PLOT).write_text(loss_plot(self._losses[:step]))


@contextlib.contextmanager
def open_run(folder: Path, settings: Settings) -> Iterator[Run]:
    """Hold a new or existing run folder. The system frees the lock if the process dies."""
    check_folder(folder)
    run = None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / _LOCK, timeout=0), ThreadPoolExecutor(1) as saver:
            yield (run := Run(folder, settings, saver))
    except filelock.Timeout:
        raise JGemmaError(f"Another run is using {folder}. Choose another folder.") from None
    except OSError as error:
        saved = f" {run.describe_saved()}" if run else ""
        raise JGemmaError(f"Cannot write to {folder}: {error}.{saved}") from error


def check_folder(folder: Path) -> None:
    if folder.is_file():
        raise JGemmaError(f"{folder} is a file, and a run needs a folder. Choose another name.")
    others = {path.name for path in folder.glob("*")} - {_LOCK, _DRAFT}
    if others and stored.MANIFEST not in others:
        raise JGemmaError(f"{folder} is not empty and is not a run folder. Choose another.")


def _identity(manifest: Mapping[str, Any]) -> dict[str, Any]:
    settings = {name: x for name, x in manifest["settings"].items() if name not in _ADJUSTABLE}
    return {
        "another base model": manifest["base"]["fingerprint"],
        "another quantize setting": manifest["base"]["quantize"],
        **settings,
        "other adapters": manifest["adapters"],
        "other data": manifest["data"]["fingerprint"],
    }


def _by_index(tree: Any) -> dict[str, Any]:
    return {f"{index:05}": leaf for index, leaf in enumerate(jax.tree.leaves(tree))}


def _orbax() -> Any:
    from orbax.checkpoint import v1

    return v1
