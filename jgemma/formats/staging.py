"""Writing a folder all at once or not at all."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from jgemma.errors import JGemmaError


def check_destination(out: Path, overwrite: bool, protected: Iterable[Path]) -> None:
    """Refuse a destination whose replacement would lose something."""
    if not out.exists():
        return
    if not out.is_dir():
        raise JGemmaError(f"{out} is a file, and an export is a folder. Choose another name.")
    if any(each.is_relative_to(out) for path in protected for each in (path, path.resolve())):
        raise JGemmaError(f"{out} holds what the model was loaded from. Export to another folder.")
    if out.is_mount() or Path.cwd().is_relative_to(out):
        raise JGemmaError(
            f"{out} is a mount point or holds the working folder, so it cannot be replaced. "
            f"Export to a folder inside it, such as {out / 'export'}."
        )
    if not overwrite and any(out.iterdir()):
        raise JGemmaError(
            f"{out} is not empty. Choose another folder, or replace it and all that it holds "
            "with overwrite=True (--overwrite)."
        )


def check_file(out: Path, overwrite: bool, protected: Iterable[Path]) -> None:
    if out in protected:
        raise JGemmaError(f"{out} is what the model was loaded from. Export to another file.")
    if out.is_dir() or (out.exists() and not overwrite):
        raise JGemmaError(f"{out} exists. Choose another name, or overwrite=True (--overwrite).")


@contextlib.contextmanager
def staged_file(out: Path, name: str) -> Iterator[Path]:
    """An empty folder beside `out`, whose file `name` takes its place if the block succeeds."""
    with _scratch(out) as scratch:
        yield Path(scratch)
        Path(scratch, name).replace(out)


def _scratch(out: Path) -> tempfile.TemporaryDirectory[str]:
    out.parent.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(prefix=f".{out.name}.partial-", dir=out.parent)


def check_space(folder: Path, size: int) -> None:
    # Some network and bucket mounts report no size at all.
    if (usage := shutil.disk_usage(folder)).total and usage.free < size:
        raise OSError(f"it needs {size / 1e9:.2f} GB, and {usage.free / 1e9:.2f} GB is free")


@contextlib.contextmanager
def staged(out: Path, overwrite: bool) -> Iterator[Path]:
    """An empty folder beside `out`, which takes its place if the block succeeds."""
    with _scratch(out) as scratch:
        new = Path(scratch, "new")
        new.mkdir()
        yield new
        if overwrite and out.exists():
            _replace(out, new, Path(f"{scratch}.old"))
        else:
            new.rename(out)  # Fails if something has filled `out` meanwhile.


def _replace(out: Path, new: Path, old: Path) -> None:
    for path in filter(Path.is_file, new.rglob("*")):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    try:
        out.rename(old)
        new.rename(out)
    finally:
        if not out.exists():
            old.rename(out)
    shutil.rmtree(old, ignore_errors=True)
