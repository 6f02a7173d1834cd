"""Ids to text, one id at a time."""

import codecs
from collections.abc import Container

from jgemma.text.codec import Codec


class Detokenizer:
    """Holds back the bytes of an unfinished character, and nothing else."""

    def __init__(self, codec: Codec, hidden: Container[int]):
        self._codec = codec
        self._hidden = hidden
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._strip_space = codec.adds_space

    def push(self, id: int) -> str:
        """The text that this id completes."""
        id = int(id)
        # An embedding table can have more rows than the tokenizer has entries.
        if id in self._hidden or not 0 <= id < self._codec.vocabulary.size:
            return ""
        piece = self._codec.piece(id)
        if self._strip_space:
            piece, self._strip_space = piece.removeprefix(b" "), False
        return self._utf8.decode(piece)

    def flush(self) -> str:
        """U+FFFD if the ids ended inside a character, and otherwise nothing."""
        return self._utf8.decode(b"", final=True)
