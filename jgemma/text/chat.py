"""A chat format: conversations to text, and which tokens of that text are replies."""

import datetime
import re
from bisect import bisect_left, bisect_right
from functools import cached_property

from jgemma.errors import JGemmaError
from jgemma.text import template
from jgemma.text.codec import Codec, Encoded, check_unicode, escape
from jgemma.text.messages import (
    IMAGE,
    Message,
    Tools,
    fold_system,
    fold_tools,
    images_in,
    uses_tools,
)
from jgemma.text.turns import ASSISTANT, CALL, FUNCTION, USER, Turns, learn_turns
from jgemma.text.vocabulary import any_of


class Chat:
    """What a template can do is found by trying it, on first use."""

    def __init__(self, templates: dict[str, str], codec: Codec):
        self._templates = templates
        self._codec = codec
        self._bos = codec.vocabulary.names.get("bos_token", "")
        self.writes_bos = any("bos_token" in source for source in templates.values())
        self.image_text: str | None = None
        """What stands for an image, with one placeholder for all of its tokens."""

    def render(
        self,
        messages: list[Message],
        tools: Tools = None,
        *,
        prompt: bool = False,
        date: datetime.date | None = None,
        thinking: bool | None = None,
    ) -> str:
        """Cleaned messages as text for `Codec.encode`. `prompt` opens a reply at the end."""
        if images_in(messages) and self.image_text is None:
            raise JGemmaError(
                "This model takes no images here. Gemma 3 from 4B up, and Gemma 4, do."
            )
        messages = [{key: x for key, x in each.items() if key != "images"} for each in messages]
        if self.folds_tools(messages, tools):
            messages, tools = fold_tools(messages, tools), None
        if messages[0]["role"] == "system" and not self._has_system:
            messages = fold_system(messages)
        messages, tools = escape([messages, tools], self._markers)
        return check_unicode(self._run(messages, tools, prompt, date, thinking)).replace(
            IMAGE, self.image_text or ""
        )

    def folds_tools(self, messages: list[Message], tools: Tools) -> bool:
        """Whether tools are written as plain JSON, because the template would lose them."""
        return uses_tools(messages, tools) and not self._has_tools

    def is_rendered(self, text: str) -> bool:
        """Whether a text starts as this template's conversations do."""
        first, text = self.turns.first, text.lstrip()
        starts = (text, text.removeprefix(self._bos).lstrip())
        return bool(first) and any(start.startswith(first) for start in starts)

    def replies(self, encoded: Encoded) -> list[tuple[int, int]]:
        """The `[start, end)` of each reply in tokens, with the token that ends it."""
        spelt, ends = self._codec.spell(encoded)
        return [
            (bisect_right(ends, start), bisect_left(ends, end) + 1)
            for start, end in self.turns.replies(spelt)
        ]

    @cached_property
    def turns(self) -> Turns:
        return learn_turns(self._run, self._codec, self._bos if self.writes_bos else "")

    @cached_property
    def _markers(self) -> re.Pattern[str]:
        # Llama 2 opens a reply with [/INST], which is ordinary text to its tokenizer.
        plain = [
            marker.strip()
            for marker in (self.turns.opener, self.turns.closer)
            if marker.strip() and not self._codec.control_pattern.search(marker)
        ]
        return any_of([*self._codec.control, *plain])

    @cached_property
    def _has_system(self) -> bool:
        return self._shows("Qzsystem", [{"role": "system", "content": "Qzsystem"}, USER, ASSISTANT])

    @cached_property
    def _has_tools(self) -> bool:
        schema = {"type": "object", "properties": {}}
        function = {"name": "other", "description": "Another.", "parameters": schema}
        return self._shows(FUNCTION, [USER, CALL], [{"type": "function", "function": function}])

    def _shows(self, word: str, messages: list[Message], tools: Tools = None) -> bool:
        try:
            return word in self._run(messages, tools)
        except JGemmaError:
            return False

    def _run(
        self,
        messages: list[Message],
        tools: Tools = None,
        prompt: bool = False,
        date: datetime.date | None = None,
        thinking: bool | None = None,
    ) -> str:
        name = "tool_use" if tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise JGemmaError(
                f"None of the model's chat templates ({', '.join(self._templates)}) is named "
                "default. Save the one to use as chat_template.jinja in the model's folder."
            )
        given = {"messages": messages, "tools": tools, "add_generation_prompt": prompt}
        variables = {**self._codec.vocabulary.names, **given, "documents": None}
        variables |= {} if thinking is None else {"enable_thinking": thinking}
        return template.render(self._templates[name], variables, date)
