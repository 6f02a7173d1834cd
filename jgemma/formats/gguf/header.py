"""A GGUF file's header.

The library's own reader takes ten seconds over a Gemma vocabulary, and believes any count.
"""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

import gguf

from jgemma.errors import JGemmaError

MOST_ITEMS = 2**23
MOST_ENTRIES = 2**16

_SCALARS = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


class Stored(NamedTuple):
    shape: tuple[int, ...]
    kind: gguf.GGMLQuantizationType
    offset: int

    @property
    def row_bytes(self) -> int:
        block, size = gguf.GGML_QUANT_SIZES[self.kind]
        return self.shape[-1] // block * size


class Header(NamedTuple):
    values: dict[str, Any]
    tensors: dict[str, Stored]


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Parser(data).header()
    except (OSError, ValueError, KeyError, TypeError, struct.error) as error:
        raise JGemmaError(
            f"{path} is not a whole GGUF file ({str(error)[:200]}). Download or copy it again."
        ) from None


class _Parser:
    def __init__(self, data: mmap.mmap):
        self._data, self._at = data, 0

    def header(self) -> Header:
        if self._take("4sI") not in ((b"GGUF", 2), (b"GGUF", 3)):
            raise ValueError("it does not begin as version 2 or 3 does")
        tensor_count, value_count = self._count(MOST_ENTRIES), self._count(MOST_ENTRIES)
        values = {self._string(): self._value(*self._take("I")) for _ in range(value_count)}
        listed = {self._string(): self._tensor() for _ in range(tensor_count)}
        start = self._at + -self._at % max(values.get("general.alignment", 32), 1)
        tensors = {name: x._replace(offset=start + x.offset) for name, x in listed.items()}
        for name, x in tensors.items():
            if x.offset + math.prod(x.shape[:-1]) * x.row_bytes > len(self._data):
                raise ValueError(f"the tensor {name} runs past its end")
        return Header(values, tensors)

    def _take(self, form: str) -> tuple[Any, ...]:
        found = struct.unpack_from(f"<{form}", self._data, self._at)
        self._at += struct.calcsize(f"<{form}")
        return found

    def _count(self, most: int) -> int:
        (count,) = self._take("Q")
        if count > min(most, len(self._data) - self._at):
            raise ValueError(f"it claims {count:,} items at byte {self._at - 8:,}")
        return count

    def _string(self) -> str:
        (length,), start = _LENGTH.unpack_from(self._data, self._at), self._at + 8
        self._at = start + length
        if length > MOST_ITEMS or self._at > len(self._data):
            raise ValueError(f"it claims {length:,} bytes of text at byte {start:,}")
        return self._data[start : self._at].decode(errors="replace")

    def _value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self._string() if kind == _STRING else self._take(_SCALARS[kind])[0]
        (inner,), count = self._take("I"), self._count(MOST_ITEMS)
        if inner == _STRING:
            return [self._string() for _ in range(count)]
        return list(self._take(f"{count}{_SCALARS[inner]}"))

    def _tensor(self) -> Stored:
        (axes,) = self._take("I")
        if not 1 <= axes <= 4:
            raise ValueError(f"it claims a tensor of {axes} axes")
        *sizes, kind, offset = self._take(f"{axes}QIQ")
        kind = gguf.GGMLQuantizationType(kind)
        if not all(sizes) or sizes[0] % gguf.GGML_QUANT_SIZES[kind][0]:
            raise ValueError(f"it claims a {kind.name} tensor of shape {sizes}")
        return Stored(tuple(reversed(sizes)), kind, offset)
