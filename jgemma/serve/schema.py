"""What a client may ask for. A field that would change the reply and is not built is refused."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, StringConstraints

from jgemma.serve.errors import Refusal

MOST_CHOICES = 128

Stop = Annotated[str, StringConstraints(min_length=1, max_length=256)]
Count = Annotated[int, Field(ge=1)]


class StreamOptions(pydantic.BaseModel):
    include_usage: bool | None = None


class Body(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True)

    model: str
    max_tokens: Count | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] | None = None
    n: Annotated[Count, Field(le=MOST_CHOICES)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    frequency_penalty: Annotated[float, Field(ge=0, le=0)] | None = None
    presence_penalty: Annotated[float, Field(ge=0, le=0)] | None = None
    logit_bias: Annotated[dict[str, Any], Field(max_length=0)] | None = None

    @classmethod
    def parse(cls, text: bytearray) -> Self:
        try:
            return cls.model_validate_json(text)
        except pydantic.ValidationError as error:
            first = error.errors(include_input=False)[0]
            name = first["loc"][0] if first["loc"] else None
            raise Refusal(400, f"{name or 'The body'}: {first['msg']}.", param=name) from None

    def settings(self) -> dict[str, Any]:
        """As `generate` takes them."""
        same = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "seed", "stop"}
        return self.model_dump(include=same)


class PlainText(pydantic.BaseModel):
    type: Literal["text"]


class Function(pydantic.BaseModel, extra="allow"):
    name: str


class Tool(pydantic.BaseModel):
    type: Literal["function"]
    function: Function


class ChatBody(Body):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["auto", "none"] | None = None
    parallel_tool_calls: bool | None = None
    response_format: PlainText | None = None
    functions: None = None
    reasoning_effort: str | None = None

    @property
    def offered(self) -> list[Tool]:
        return [] if self.tool_choice == "none" else self.tools or []

    def settings(self) -> dict[str, Any]:
        return super().settings() | {
            "max_new_tokens": self.max_completion_tokens or self.max_tokens,
            "thinking": self.reasoning_effort and self.reasoning_effort != "none",
            "logprobs": self.logprobs,
            "top_logprobs": self.top_logprobs,
        }


class TextBody(Body):
    prompt: str | list[str] | list[int] | list[list[int]]
    logprobs: int | None = None
    echo: Literal[False] | None = None
    best_of: Literal[1] | None = None
    suffix: None = None

    def settings(self) -> dict[str, Any]:
        return super().settings() | {
            "max_new_tokens": self.max_tokens or 16,  # OpenAI's default for this endpoint.
            "logprobs": self.logprobs is not None,
            "top_logprobs": self.logprobs,
        }
