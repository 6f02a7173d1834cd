"""A checkpoint that bitsandbytes stored in 4 bits, seen as the 16-bit one that it stands for.

A weight is a run of codes, two to a byte with the first in the high bits, over its flattened
values. `quant_map` gives each code's value and `absmax` each block's scale. The scales may be
8-bit codes in their turn, under the names `nested_*`. `quant_state` is JSON.
"""

import json
import math
from typing import Any

import ml_dtypes
import numpy as np

from jgemma.errors import JGemmaError
from jgemma.formats.checkpoint import StoredCheckpoint, Tensor
from jgemma.ops.quantized import NF4_BLOCK, NF4_VALUES

_STATE = ".quant_state.bitsandbytes__"


def is_4_bit(stored: StoredCheckpoint) -> bool:
    return any(_STATE in name for name in stored.tensors)


class FourBit:
    def __init__(self, stored: StoredCheckpoint):
        self._stored, self.paths = stored, stored.paths
        self._states = {
            n.partition(_STATE)[0]: self._state(n) for n in stored.tensors if _STATE in n
        }
        self.tensors = {
            name: tensor
            for name, tensor in stored.tensors.items()
            if name.partition(".weight.")[0] + ".weight" not in self._states
        }
        for name, state in self._states.items():
            self.tensors[name] = Tensor(tuple(state["shape"]), np.dtype(ml_dtypes.bfloat16))

    def read(self, name: str, rows: slice = slice(None)) -> np.ndarray:
        if name not in self._states:
            return self._stored.read(name, rows)
        start, stop = self._extent(name, rows)
        block = self._states[name]["blocksize"]
        pairs = self._bytes(name, start // 2, -(-stop // 2))
        codes = np.stack([pairs >> 4, pairs & 15], axis=-1).ravel()[start % 2 :][: stop - start]
        scales = self._scales(name, start // block, -(-stop // block)).repeat(block)
        values = self._stored.read(f"{name}.quant_map")[codes]
        values *= scales[start % block :][: stop - start]
        return values.astype(ml_dtypes.bfloat16).reshape(-1, self.tensors[name].shape[1])

    def is_nf4(self, name: str) -> bool:
        """Whether `codes` and `scales` give it as a `Quantized` holds it."""
        return (
            name in self._states
            and self._states[name]["blocksize"] == NF4_BLOCK
            and self.tensors[name].shape[1] % NF4_BLOCK == 0
            and np.array_equal(self._stored.read(f"{name}.quant_map"), NF4_VALUES)
        )

    def codes(self, name: str, rows: slice) -> np.ndarray:
        start, stop = self._extent(name, rows)
        return self._bytes(name, start // 2, stop // 2).reshape(rows.stop - rows.start, -1)

    def scales(self, name: str, rows: slice) -> np.ndarray:
        start, stop = (index // NF4_BLOCK for index in self._extent(name, rows))
        return self._scales(name, start, stop).reshape(rows.stop - rows.start, -1)

    def _extent(self, name: str, rows: slice) -> tuple[int, int]:
        height, width = self.tensors[name].shape
        start, stop, _ = rows.indices(height)
        return start * width, stop * width

    def _bytes(self, name: str, start: int, stop: int) -> np.ndarray:
        size = self._stored.tensors[name].dtype.itemsize  # FSDP users store them in wider types.
        words = self._stored.read(name, slice(start // size, -(-stop // size)))
        return words.ravel().view(np.uint8)[start % size :][: stop - start]

    def _scales(self, name: str, start: int, stop: int) -> np.ndarray:
        state, scales = self._states[name], self._stored.read(f"{name}.absmax", slice(start, stop))
        if "nested_offset" not in state:
            return scales.astype(np.float32)
        outer = self._stored.read(f"{name}.nested_absmax")
        outer = outer[np.arange(start, stop) // state["nested_blocksize"]]
        values = self._stored.read(f"{name}.nested_quant_map")[scales]
        return values * outer + np.float32(state["nested_offset"])

    def _state(self, key: str) -> dict[str, Any]:
        """A weight's `quant_state`, checked against the tensors that it describes."""
        name, tensors = key.partition(_STATE)[0], self._stored.tensors
        try:
            state = json.loads(self._stored.read(key).tobytes())
            height, width = state["shape"]
            blocks = math.ceil(height * width / state["blocksize"])
            sizes = {"absmax": blocks, "quant_map": 16}
            if "nested_offset" in state:
                outer = math.ceil(blocks / state["nested_blocksize"])
                sizes |= {"nested_absmax": outer, "nested_quant_map": 256}
            whole = tensors[name].nbytes == math.ceil(height * width / 2)
            if whole and all(tensors[f"{name}.{part}"].shape == (n,) for part, n in sizes.items()):
                return state
        except (ValueError, KeyError, TypeError, ZeroDivisionError):
            pass
        raise JGemmaError(
            f"The 4-bit tensor {name} in {self.paths[0].parent} does not match its quant_state. "
            "Download or copy the whole model again."
        )
