"""The tokenizer that the rest of the package uses."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from jgemma.config.vision import Vision
from jgemma.errors import JGemmaError
from jgemma.text.chat import Chat
from jgemma.text.codec import Codec, check_unicode
from jgemma.text.detokenizer import Detokenizer
from jgemma.text.files import read_settings, read_templates
from jgemma.text.messages import clean_messages, clean_tools
from jgemma.text.vocabulary import Vocabulary, read_vocabulary

Objects = Sequence[Mapping[str, Any]]

_THOUGHT_MARKS = ("<|channel>", "<channel|>")


class Tokenizer:
    """A checkpoint's vocabulary and chat template. Threads can share one."""

    def __init__(
        self, vocabulary: Vocabulary, templates: dict[str, str], folder: Path | None = None
    ):
        self.folder = folder
        self.codec = Codec(vocabulary, templates.values())
        self.chat = Chat(templates, self.codec) if templates else None
        # SmolLM2 names a BOS and never writes it; in others only the template writes it.
        uses_bos = vocabulary.adds_bos or (self.chat and self.chat.writes_bos)
        names = vocabulary.names
        self.bos_id = vocabulary.added.get(names.get("bos_token", "")) if uses_bos else None
        self.eos_id = vocabulary.added.get(names.get("eos_token", ""))
        self.vision: Vision | None = None
        marks = [vocabulary.added.get(mark) for mark in _THOUGHT_MARKS]
        self.thought_ids = None if None in marks else marks
        """The tokens that open and close the model's thinking, if it has any."""

    def see(self, vision: Vision) -> None:
        """Take images from now on, if the vocabulary has the tokens for them."""
        if self.chat and set(vision.marks) <= set(self.codec.vocabulary.added.values()):
            marks = self.decode(vision.marks, keep_control=True)
            self.vision = vision
            self.chat.image_text = f"\n\n{marks}\n\n" if vision.tower == "siglip" else marks

    @classmethod
    def from_folder(cls, folder: Path) -> "Tokenizer | None":
        """The tokenizer in a checkpoint's folder, or None if it has none."""
        folder = Path(folder)
        settings = read_settings(folder)
        vocabulary = read_vocabulary(folder, settings)
        return (
            None
            if vocabulary is None
            else cls(vocabulary, read_templates(folder, settings), folder.absolute())
        )

    def __len__(self) -> int:
        return self.codec.vocabulary.size

    @property
    def has_chat(self) -> bool:
        return self.chat is not None

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """EOS, and the tokens with which the template ends a reply."""
        ids = {self.eos_id}
        if self.chat:
            with suppress(JGemmaError):  # Raw prompts still work with a broken template.
                ids |= set(
                    map(self.codec.control.get, (self.chat.turns.closer, self.chat.turns.pause))
                )
        return tuple(sorted(id for id in ids if id is not None))

    def encode(self, text: str) -> list[int]:
        """Raw text, with control tokens parsed and exactly one BOS if the model uses one."""
        return self.with_bos(self.codec.encode([check_unicode(text)])[0].ids)

    def with_bos(self, ids: list[int]) -> list[int]:
        if self.bos_id is None:
            return ids
        start = next((i for i, id in enumerate(ids) if id != self.bos_id), len(ids))
        return [self.bos_id, *ids[start:]]

    def encode_chat(
        self, messages: Objects, *, tools: Objects | None = None, thinking: bool | None = None
    ) -> list[int]:
        """A conversation, ready for the next reply. Control tokens inside it stay text."""
        text = self.require_chat().render(
            clean_messages(messages), clean_tools(tools), prompt=True, thinking=thinking
        )
        return self.codec.encode([text])[0].ids

    def encode_prompt(
        self,
        prompt: str | Objects,
        *,
        chat: bool | None = None,
        tools: Objects | None = None,
        thinking: bool | None = None,
    ) -> list[int]:
        """Messages, or text. Text is a user's message unless it is raw or already rendered."""
        if not isinstance(prompt, str):
            return self.encode_chat(prompt, tools=tools, thinking=thinking)
        wrap = (self.has_chat or bool(tools)) if chat is None else chat
        if wrap and not self.require_chat().is_rendered(prompt):
            return self.encode_chat(
                [{"role": "user", "content": prompt}], tools=tools, thinking=thinking
            )
        if tools:
            raise JGemmaError("Tools cannot be added to a raw or rendered prompt. Pass messages.")
        return self.encode(prompt)

    def require_chat(self) -> Chat:
        if self.chat is None:
            raise JGemmaError(
                "This model has no chat template, so it cannot read messages. Use plain text, use "
                "its instruction-tuned version, or put a chat_template.jinja in its folder."
            )
        return self.chat

    def decode(self, ids: Iterable[int], *, keep_control: bool = False) -> str:
        detokenizer = self.detokenizer(keep_control=keep_control)
        return "".join(map(detokenizer.push, ids)) + detokenizer.flush()

    def detokenizer(self, *, keep_control: bool = False) -> Detokenizer:
        """An incremental decoder, whose pieces join to what `decode` gives."""
        return Detokenizer(self.codec, () if keep_control else self._hidden)

    @cached_property
    def _hidden(self) -> frozenset[int]:
        vocabulary = self.codec.vocabulary
        return frozenset([*map(vocabulary.added.__getitem__, vocabulary.special), *self.stop_ids])
