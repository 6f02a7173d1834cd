"""`Chat`."""

from collections.abc import Mapping, Sequence
from typing import Any

from jgemma.api.generation import Stream
from jgemma.api.model import Model
from jgemma.api.requests import Tools, request_of, resolved
from jgemma.decode import Completion, Engine
from jgemma.errors import JGemmaError

# A chat's cache starts at this length, and doubles when the conversation outgrows it.
_CHAT_LENGTH = 4096


class Chat:
    """A conversation that keeps its cache, so that each turn computes only what is new.

    It takes the settings of `stream`. `messages` is a plain list, and may be edited between turns.
    """

    def __init__(
        self,
        model: Model,
        system: str | None = None,
        *,
        tools: Tools | None = None,
        **settings: Any,
    ):
        if model.tokenizer is None:
            raise JGemmaError("A chat needs a tokenizer, and this model has none.")
        model.tokenizer.require_chat()
        self.messages: list[dict[str, Any]] = (
            [] if system is None else [{"role": "system", "content": system}]
        )
        self._model, self._tools = model, tools
        self._models, self._settings = resolved(model, settings)
        self._engine: Engine | None = None
        self._stream: Stream | None = None

    def send(self, text: str | Sequence[Mapping[str, Any]]) -> Stream:
        """The reply to a user's text or parts. A reply that is still open ends where it is."""
        if self._stream:
            self._stream.close()
        model, message = self._model, {"role": "user", "content": text}
        prompt = [*self.messages, message]
        request = request_of(model, prompt, self._settings, True, self._tools)
        length = request.longest(model.config.context_length)
        if self._engine is None or self._engine.broken or self._engine.length < length:
            self._engine = None  # Free the old cache first.
            length = max(length, _CHAT_LENGTH)
            self._engine = Engine(self._models, model.tokenizer, length=length, requests=1)

        answer = {"role": "assistant", "content": ""}

        def record(completion: Completion) -> None:
            answer["content"] = completion.text
            if not completion.tokens:  # The turn never began.
                self.messages[:] = [
                    m for m in self.messages if m is not message and m is not answer
                ]

        self._stream = Stream(self._engine, request, record)
        self.messages += [message, answer]
        return self._stream
