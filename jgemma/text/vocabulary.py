"""One interface over tokenizer.json and tokenizer.model: text to ids, and an id to its bytes."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

from jgemma.errors import JGemmaError
from jgemma.text.files import named_tokens

BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")

# Byte-level vocabularies write a printable byte as itself, and number the rest from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Vocabulary(Protocol):
    size: int
    added: dict[str, int]  # Tokens that are matched whole, wherever they stand in a text.
    special: set[str]  # Those of them that are not text.
    names: dict[str, str]  # "bos_token" and the like.
    adds_bos: bool

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Ids for each text, on all cores, with added tokens matched and no BOS."""

    def piece(self, id: int) -> bytes:
        """The UTF-8 that an id stands for, which may be part of a character."""


def read_vocabulary(folder: Path, settings: dict[str, Any]) -> Vocabulary | None:
    for name, kind in (("tokenizer.json", JsonVocabulary), ("tokenizer.model", SentencePieces)):
        if (path := folder / name).is_file():
            try:
                return kind(path, settings)
            except Exception as error:  # tokenizers raises nothing more specific.
                raise JGemmaError(f"Cannot read {path}: {error}. Download it again.") from error
    return None


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """A pattern whose one group matches the longest of `tokens`."""
    choices = "|".join(map(re.escape, sorted(tokens, key=len, reverse=True)))
    return re.compile(f"({choices or '(?!)'})")


class JsonVocabulary:
    def __init__(self, path: Path, settings: dict[str, Any]):
        import tokenizers

        loaded = tokenizers.Tokenizer.from_file(str(path))
        self.changes = _overrides(loaded, settings)
        if self.changes:
            spec = json.loads(path.read_bytes()) | self.changes
            loaded = tokenizers.Tokenizer.from_str(json.dumps(spec))
        self._byte_level = "ByteLevel" in _kinds(loaded.decoder)
        self._backend, self._encode_batch, added = _prepared(loaded)

        self._added_ids = set(added)
        self.size = self._backend.get_vocab_size()
        self.names = named_tokens(settings)
        self.added = {token.content: id for id, token in added.items()}
        self.special = {token.content for token in added.values() if token.special}
        self.special |= self.added.keys() & self.names.values()
        if start := self._backend.encode("").ids:
            self.names.setdefault("bos_token", self._backend.id_to_token(start[0]))
        self.adds_bos = bool(start) and start[0] == self.added.get(self.names["bos_token"])

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [each.ids for each in self._encode_batch(texts, add_special_tokens=False)]

    def piece(self, id: int) -> bytes:
        token = self._backend.id_to_token(id) or ""
        if not self._byte_level:
            return _sentencepiece_bytes(token)
        return token.encode() if id in self._added_ids else bytes(map(_BYTE_OF.__getitem__, token))


class SentencePieces:
    def __init__(self, path: Path, settings: dict[str, Any]):
        import sentencepiece

        model = self._model = sentencepiece.SentencePieceProcessor(model_file=str(path))
        model_adds_space = model.normalize("a") != "a"
        self._spaced = model_adds_space and _wants_space(settings)
        self._spaces_every_run = bool(settings.get("legacy"))
        # The model's own space cannot be turned off, so a newline takes it and is then dropped.
        self._lead = "\n" if model_adds_space else ""

        own = {"bos": model.bos_id(), "eos": model.eos_id(), "unk": model.unk_id()}
        own["pad"] = model.pad_id()
        self.names = {f"{name}_token": model.id_to_piece(id) for name, id in own.items() if id >= 0}
        self.special = set(self.names.values())
        self.names |= named_tokens(settings)
        listed = settings.get("additional_special_tokens") or []
        self.special |= {*self.names.values(), *(each for each in listed if isinstance(each, str))}

        self.added = {}
        for id, token in settings["added_tokens_decoder"].items():
            self.added[token["content"]] = int(id)
            if token.get("special"):
                self.special.add(token["content"])
        # The settings may not list the model's own markers, such as Gemma's <start_of_turn>.
        for id, piece in enumerate(model.id_to_piece(list(range(len(model))))):
            if piece[0] in "<[" and piece not in self.added:
                if model.is_control(id):
                    self.special.add(piece)
                if piece in self.special or (piece[-1] == ">" and id in model.encode(piece)):
                    self.added[piece] = id
        self.special &= self.added.keys()

        self._extra = {id: text for text, id in self.added.items() if id >= len(model)}
        # SentencePiece matches its other added tokens itself, and much faster.
        self._splitter = any_of({*self.special, *self._extra.values()})
        self.size = max([len(model) - 1, *self._extra]) + 1
        self.adds_bos = settings.get("add_bos_token", True)

    def encode(self, texts: list[str]) -> list[list[int]]:
        splits = [self._splitter.split(text) for text in texts]
        runs = [self._with_space(run, i) for parts in splits for i, run in enumerate(parts[::2])]
        skip = len(self._model.encode(self._lead))
        encoded = (ids[skip:] for ids in self._model.encode([self._lead + run for run in runs]))
        rows = []
        for parts in splits:
            ids = next(encoded)
            for token in parts[1::2]:
                ids += [self.added[token], *next(encoded)]
            rows.append(ids)
        return rows

    def _with_space(self, run: str, index: int) -> str:
        wanted = self._spaced and (index == 0 or self._spaces_every_run)
        return f" {run}" if wanted and run and run[0] not in " ▁" else run

    def piece(self, id: int) -> bytes:
        if id >= len(self._model):
            return self._extra.get(id, "").encode()
        return _sentencepiece_bytes(self._model.id_to_piece(id))


def _sentencepiece_bytes(piece: str) -> bytes:
    byte = BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()


def _wants_space(settings: dict[str, Any]) -> bool:
    return settings.get("add_prefix_space") is not False


def _overrides(loaded: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """Where transformers departs from tokenizer.json. An export must get the same ids there."""
    split: dict[str, Any]
    if "Prepend" in _kinds(loaded.normalizer) and not settings.get("legacy"):
        # Llama 2's file would put a space after each control token.
        scheme = "first" if _wants_space(settings) else "never"
        split = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    elif settings.get("tokenizer_class") in ("GPT2Tokenizer", "GPT2TokenizerFast"):
        # SmolLM2's file would split off digits first.
        split = {"type": "ByteLevel", "trim_offsets": True, "use_regex": True}
        split["add_prefix_space"] = bool(settings.get("add_prefix_space"))
    else:
        return {}
    return {"normalizer": None, "pre_tokenizer": split}


def _kinds(component: Any) -> list[str]:
    """The names of the steps in one stage of a tokenizers pipeline."""
    state = component.__getstate__().decode() if component is not None else ""
    return re.findall(r'"type":\s*"(\w+)"', state)


def _prepared(loaded: Any) -> tuple[Any, Any, dict[int, Any]]:
    """An encoder that never pads or cuts, its batch method and added tokens, in 0.x or 1.x."""
    if hasattr(loaded, "compile"):
        loaded.padding = loaded.truncation = None
        compiled = loaded.compile()
        return compiled, compiled.encode_batch, compiled.added_tokens
    loaded.no_padding()
    loaded.no_truncation()
    return loaded, loaded.encode_batch_fast, loaded.get_added_tokens_decoder()
