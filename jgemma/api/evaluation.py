"""`evaluate`."""

import jax
import numpy as np
import rich.progress

from jgemma import backend, sharding
from jgemma.api.examples import examples_for
from jgemma.api.model import Model
from jgemma.console import console
from jgemma.data import Data, batches, pack
from jgemma.train.schedule import default_batch_size, row_length
from jgemma.train.sft import next_token_loss

_summed_loss = jax.jit(next_token_loss, compiler_options=backend.COMPILER_OPTIONS)


def evaluate(model: Model, data: Data, *, max_length: int | None = None) -> dict[str, float]:
    """`loss`, the mean over the tokens that training would score; `perplexity`; and `tokens`."""
    examples = examples_for(Model.required(model, "evaluate"), data, max_length)
    length = row_length(examples, examples.summary.max_length)
    rows = pack(examples, length=length, seed=None)
    work = batches(
        rows,
        default_batch_size(length, len(rows), sharding.ways(model.decoder.mesh, *sharding.ROWS)),
    )
    sums = []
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
