"""`evaluate`."""

import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
import rich.progress

from jgemma import backend, sharding
from jgemma.api.examples import examples_for, with_images
from jgemma.api.model import Model
from jgemma.console import console
from jgemma.data import Data, batches, length_limit, pack, windows
from jgemma.errors import JGemmaError
from jgemma.train.schedule import default_batch_size, row_length
from jgemma.train.sft import next_token_loss

_summed_loss = jax.jit(next_token_loss, compiler_options=backend.COMPILER_OPTIONS)


def evaluate(
    model: Model, data: Data, *, max_length: int | None = None, windows: int | None = None
) -> dict[str, float]:
    """`loss`, the mean over the tokens that training would score; `perplexity`; and `tokens`.

    A .txt file is scored as llama.cpp does it, in windows of `max_length` (512), of which
    `windows` limits the number.
    """
    rows, images = _rows(Model.required(model, "evaluate"), data, max_length, windows)
    length = len(rows[0].tokens)
    work = batches(
        rows,
        default_batch_size(length, len(rows), sharding.ways(model.decoder.mesh, *sharding.ROWS)),
    )
    work, sums = with_images(work, model, images), []
    for index in rich.progress.track(
        range(len(work)),
        "Evaluating",
        console=console,
        transient=True,
        disable=not (console.is_terminal or console.is_jupyter),
    ):
        sums.append(_summed_loss(model.decoder, work[index]))
        if index:  # Each result is read while the next batch runs.
            sums[-2] = tuple(map(float, sums[-2]))
    total, count = np.asarray(sums, np.float64).sum(axis=0).tolist()
    return {"loss": total / count, "perplexity": float(np.exp(total / count)), "tokens": int(count)}


def _rows(model: Model, data: Data, max_length: int | None, most: int | None) -> Any:
    is_text = isinstance(data, str | os.PathLike) and Path(data).suffix.lower() == ".txt"
    if most is not None and (not is_text or not isinstance(most, int) or most < 1):
        raise JGemmaError(f"windows is a count of 1 or more, for a .txt file; not {most!r}.")
    if not is_text or model.tokenizer is None:
        examples = examples_for(model, data, max_length)
        return pack(
            examples, length=row_length(examples, examples.summary.max_length), seed=None
        ), examples.images
    import grain

    context = model.config.context_length
    length = length_limit(max_length or min(windows.DEFAULT_WINDOW, context), context)
    rows = windows.windows(Path(data).expanduser(), model.tokenizer, length, most)  # type: ignore[arg-type]
    model.check_ids(max(row.tokens.max() for row in rows))
    return grain.MapDataset.source(rows), ()
