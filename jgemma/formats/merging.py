"""Base weights with their adapters added, seen as a checkpoint."""

import math
from collections.abc import Mapping

import numpy as np

from jgemma.console import say
from jgemma.errors import JGemmaError
from jgemma.formats import names
from jgemma.formats.checkpoint import FLOATS, Tensor, chunks
from jgemma.formats.current import Current
from jgemma.formats.factors import Factors

_TOLERABLE_LOSS = 1 / 3
_SAMPLED_VALUES = 1 << 15


class Merged:
    """Sums are made in float32 as rows are read, and rounded once, to `dtype` or the source's."""

    def __init__(self, base: Current, adapters: Mapping[str, Factors], dtype: np.dtype | None):
        self._base = base
        self._updates = {
            base.naming(names.adapted(name)): x._replace(a=x.b.T, b=x.a.T)
            if name == "embed_tokens"
            else x
            for name, x in adapters.items()
            if x.b.any() or x.magnitude is not None
        }
        self.dtype = dtype
        """The type to load it in, if the source's would not do."""
        self.tensors = {name: base.stored.tensors[base.origin(name)] for name in base.tensors}
        if dtype is not None:
            self._retype([n for n, t in self.tensors.items() if t.dtype.name in FLOATS], dtype)
        trained = [name for name in self.tensors if name in self._updates or name in base.changed]
        if (loss := self._rounding_loss(trained)) > _TOLERABLE_LOSS:
            narrow = min((self.tensors[n].dtype for n in trained), key=lambda t: t.itemsize)
            why = f"Rounding to {narrow} loses {min(loss, 1):.0%} of what training changed"
            if dtype is None:
                say(f"{why}, so the trained tensors are exported in float32. Load them as that.")
                self.dtype = np.dtype(np.float32)
                self._retype(trained, self.dtype)
            else:
                say(f"{why}. To keep it all, leave dtype out or export the adapter.")

    def read(self, name: str, rows: slice = slice(None)) -> np.ndarray:
        values = self._exact(name, rows) if name in self._updates else self._base.read(name, rows)
        with np.errstate(over="ignore"):
            rounded = values.astype(self.tensors[name].dtype, copy=False)
        if rounded.dtype == np.float16 != values.dtype and np.isinf(rounded).any():
            raise JGemmaError(f"{name} overflows float16. Export in bfloat16 or float32.")
        return rounded

    def _retype(self, chosen: list[str], dtype: np.dtype) -> None:
        self.tensors |= {name: Tensor(self.tensors[name].shape, dtype) for name in chosen}

    def _exact(self, name: str, rows: slice) -> np.ndarray:
        values = self._base.read(name, rows).astype(np.float32)
        if name not in self._updates:
            return values
        a, b, alpha, magnitude = self._updates[name]
        scale = np.float32(alpha / len(a))
        if values.ndim == 3:  # Experts.
            count = self.tensors[name].shape[0]
            a, b = (
                a.reshape(count, -1, a.shape[1])[rows],
                b.reshape(len(b), -1, count).transpose(2, 0, 1),
            )
        values += b[rows] * scale @ a
        if magnitude is not None:
            values *= (magnitude[rows] / np.linalg.norm(values, axis=1).clip(1e-30))[:, None]
        return values

    def _rounding_loss(self, trained: list[str]) -> float:
        """The norm of the rounding error over the norm of all that training changed."""
        error = update = 0.0
        for name in trained:
            shape, dtype = self.tensors[name]
            for rows in chunks(shape):
                count = height = rows.stop - rows.start
                # An adapter's update is dense, so some rows will do. Any other may be sparse.
                if name not in self._base.changed:
                    count = min(height, math.ceil(_SAMPLED_VALUES / math.prod(shape[1:])))
                sample = slice(rows.start, rows.start + count)
                exact = self._exact(name, sample)
                before = self._base.as_loaded(name, sample)
                error += _squared_distance(exact, exact.astype(dtype)) * height / count
                update += _squared_distance(exact, before) * height / count
            if math.isnan(update):
                raise JGemmaError(f"{name} is not finite, so its training diverged.")
        return math.sqrt(error / update) if update else 0.0


def _squared_distance(first: np.ndarray, second: np.ndarray) -> float:
    difference = first - second.astype(np.float32)
    return float(np.vdot(difference, difference))
