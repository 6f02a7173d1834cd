"""`export`."""

import dataclasses
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jax.typing import DTypeLike
from threadpoolctl import threadpool_limits

from jgemma import hosts
from jgemma.api.model import Model
from jgemma.console import say
from jgemma.errors import JGemmaError
from jgemma.formats import description, factors, hf, opening, orbax, peft, staging
from jgemma.formats.checkpoint import float_type, some
from jgemma.formats.current import Current
from jgemma.formats.merging import Merged
from jgemma.formats.source import Source, last_modified


def export(
    model: Model,
    out: str | os.PathLike[str],
    *,
    format: str = "hf",
    dtype: DTypeLike | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a model to the folder `out`, and return that folder's path.

    `format` is "hf" (adapters merged into the weights), "peft" (the adapters alone) or "orbax"
    (weights and adapters, apart). Untrained tensors keep their stored type unless `dtype` is
    given. A folder that is not empty is replaced only with `overwrite`; a failure leaves it as
    it was.
    """
    source = Model.required(model, "export").source
    out = check_export(out, format, dtype, overwrite, source.paths if source else ())
    wanted = None if dtype is None else float_type(dtype)
    model = hosts.whole(model)
    with hosts.together():
        if hosts.leads():
            _write(model, out, format, wanted, overwrite)
    return out


def _write(model: Model, out: Path, format: str, wanted: np.dtype | None, overwrite: bool) -> None:
    source = model.source
    try:
        # Rows are merged on several threads, against which the BLAS's own would spin.
        with staging.staged(out, overwrite) as folder, threadpool_limits(1, "blas"):
            _WRITERS[format](model, folder, wanted)
            for path in source.companions if source else ():
                shutil.copyfile(path, folder / path.name)
    except OSError as error:
        raise JGemmaError(f"Cannot export to {out}: {error}. Nothing was changed.") from error


def check_export(
    out: str | os.PathLike[str],
    format: str,
    dtype: DTypeLike | None,
    overwrite: bool,
    protected: Sequence[Path] = (),
) -> Path:
    """Refuse what can be refused without the model. Returns the destination in full."""
    if format not in _WRITERS:
        raise JGemmaError(f"format must be one of {', '.join(_WRITERS)}, not {format!r}.")
    if dtype is not None:
        float_type(dtype)
    out = Path(out).expanduser().resolve()
    try:
        staging.check_destination(out, overwrite, protected)
    except OSError as error:
        raise JGemmaError(f"Cannot export to {out}: {error}.") from error
    return out


def _write_hf(model: Model, folder: Path, dtype: np.dtype | None) -> None:
    source, base = _base(model)
    merged = Merged(base, factors.extract(model.decoder), dtype)
    _begin(model, source, folder, merged)
    hf.write(folder, merged)


def _write_orbax(model: Model, folder: Path, dtype: np.dtype | None) -> None:
    source, base = _base(model)
    weights = base if dtype is None else Merged(base, {}, dtype)
    _begin(model, source, folder, weights)
    is_original = not (base.changed or source.quantize) and weights.tensors == base.stored.tensors
    original = _original(source, base) if is_original else None
    orbax.write(folder, weights, factors.extract(model.decoder), original)


def _write_peft(model: Model, folder: Path, dtype: np.dtype | None) -> None:
    if not (adapters := factors.extract(model.decoder)):
        raise JGemmaError('This model has no adapters to export. Use format="hf" or "orbax".')
    original: tuple[str | None, str | None] = (None, None)
    if model.source is not None:
        source, base = _base(model)
        if base.changed:
            raise JGemmaError(
                f"The base weights are no longer those of {source.name} ({some(base.changed)}), "
                'so the adapters alone would not give this model. Use format="hf" or "orbax".'
            )
        if source.quantize:
            say(
                f"These adapters go with {source.name} in {source.quantize}. On its 16-bit weights "
                'they give slightly different results; format="hf" gives this model exactly.'
            )
        original = _original(source, base)
    peft.write(folder, adapters, model.config, original, dtype or np.dtype(np.float32))


def _base(model: Model) -> tuple[Source, Current]:
    """The model's base weights, compared with those that it was loaded from."""
    if (source := model.source) is None:
        raise JGemmaError(
            "This model was made in memory, so it has no config.json to export. Start from "
            "jgemma.load, or keep the source: Model(decoder, loaded.tokenizer, loaded.source)."
        )
    stored, config = opening.reopen(source)
    free = {"context_length": config.context_length, "tied_head": config.tied_head}
    if dataclasses.replace(model.config, **free) != config:  # type: ignore[arg-type]
        raise JGemmaError(f"The model's config is no longer that of its source, {source.name}.")
    base = Current(model.decoder, stored)
    # The fingerprint only samples, so a rewritten file may be why they differ.
    if base.changed and last_modified(stored) != source.modified:
        raise opening.changed(source, f"It was rewritten, and {some(base.changed)} differs.")
    return source, base


def _begin(model: Model, source: Source, folder: Path, weights: Current | Merged) -> None:
    staging.check_space(folder, sum(tensor.nbytes for tensor in weights.tensors.values()))
    description.write_config(folder, source.folder, weights.dtype, model.decoder.lm_head is None)


def _original(source: Source, base: Current) -> tuple[str, str | None]:
    """The name and revision under which transformers, if it can at all, finds the source."""
    if isinstance(base.stored, orbax.Orbax) and base.stored.base is not None:
        name, revision = base.stored.base
        if revision is not None or Path(name).is_dir():
            return name, revision
    return source.name, source.revision


_WRITERS = {"hf": _write_hf, "peft": _write_peft, "orbax": _write_orbax}
