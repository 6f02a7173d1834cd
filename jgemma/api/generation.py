"""`generate`, `stream` and `Chat`."""

import dataclasses
import itertools
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from rich.progress import MofNCompleteColumn, Progress

from jgemma import hosts
from jgemma.api.model import Model
from jgemma.console import console
from jgemma.decode import Completion, Engine, Models, Reply, Request, Settings
from jgemma.decode.drafting import lenders
from jgemma.decode.prompts import is_batch, request_for
from jgemma.decode.request import check_number
from jgemma.errors import JGemmaError
from jgemma.modules import Decoder
from jgemma.ops.quantized import FP8

__all__ = [
    "Chat",
    "Completion",
    "Stream",
    "generate",
    "models_for",
    "request_of",
    "settings_for",
    "stream",
]

Stop = str | int | Sequence[str | int]
Tools = Sequence[Mapping[str, Any]]

# A chat's cache starts at this length, and doubles when the conversation outgrows it.
_CHAT_LENGTH = 4096
_GUESSES = 3
_PANGRAM = "The quick brown fox jumps over 12 lazy dogs."


def generate(
    model: Model,
    prompt: Any,
    *,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    stop: Stop | None = None,
    seed: int | None = None,
    chat: bool | None = None,
    tools: Tools | None = None,
    thinking: bool | None = None,
    logprobs: bool = False,
    top_logprobs: int = 0,
    n: int | None = None,
    slots: int | None = None,
    draft: Model | str | None = None,
    draft_tokens: int | None = None,
    kv_cache: str | None = None,
) -> Any:
    """The `Completion` of a prompt, or a list of them for a list of prompts.

    Settings left at None come from the model's generation_config.json.

    Args:
        prompt: Text, messages, token ids or embeddings `[length, hidden]`; or a list of prompts.
        temperature: 0 is greedy.
        stop: Strings and token ids that end a reply, beside the model's own stop tokens.
        seed: With one, a prompt gets the same reply whatever else is in the batch.
        chat: Whether text is a user's message. By default it is, if there is a chat template.
        thinking: Whether Gemma 4 thinks first. Its thoughts are the result's `reasoning`.
        logprobs: Report each new token's log-probability.
        top_logprobs: Also report this many of the likeliest tokens at each step.
        n: Give a list of this many samples in place of each `Completion`.
        slots: How many replies to make at once. The default is as many as fit in memory.
        draft: A smaller model with the same tokenizer, or "lookup" to copy from the text so far.
            It guesses `draft_tokens` ahead, which may be faster and does not change the reply.
        kv_cache: "fp8" rounds the cached keys and values to 8 bits.
    """
    models = models_for(model, draft, draft_tokens, kv_cache)
    settings = settings_for(
        model,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        stop=stop,
        seed=seed,
        thinking=thinking,
        logprobs=logprobs,
        top_logprobs=top_logprobs,
    )
    samples = 1 if n is None else n
    check_number("n", samples)
    batch = is_batch(prompt)
    requests = []
    for index, each in enumerate(prompt if batch else [prompt]):
        try:
            request = request_of(model, each, settings, chat, tools)
        except JGemmaError as error:
            raise JGemmaError(f"prompts[{index}]: {error}") if batch else error from None
        requests += [dataclasses.replace(request, sample=sample) for sample in range(samples)]
    results: list[Any] = _complete(_engine_for(model, models, requests, slots), requests)
    if n is not None:
        results = [results[at : at + n] for at in range(0, len(results), n)]
    return results if batch else results[0]


def stream(
    model: Model,
    prompt: Any,
    *,
    chat: bool | None = None,
    tools: Tools | None = None,
    **settings: Any,
) -> "Stream":
    """The reply to one prompt, as pieces of text. It takes the settings of `generate`."""
    if is_batch(prompt):
        raise JGemmaError("stream takes one prompt. Give a list of prompts to generate.")
    if model.tokenizer is None:
        raise JGemmaError("stream yields text, and this model has no tokenizer. Use generate.")
    models, resolved = _resolve(model, settings)
    request = request_of(model, prompt, resolved, chat, tools)
    engine = _engine_for(model, models, [request])
    return Stream(engine, request, lambda _: engine.free())


def settings_for(model: Model, **given: Any) -> Settings:
    """Checked settings, with the model's own defaults and stop tokens."""
    names = {field.name for field in dataclasses.fields(Settings)} - {"stop_ids", "stop_strings"}
    if unknown := given.keys() - names - {"stop"}:
        known = ", ".join(sorted([*names, "stop"]))
        raise JGemmaError(f"{min(unknown)} is not a setting of one reply. Those are: {known}.")
    config = {} if model.source is None else model.source.generation
    if given.get("seed") is None and jax.process_count() > 1:  # Every host must draw alike.
        given["seed"] = hosts.everyones(secrets.randbits(63))[0]
    stop_ids = () if model.tokenizer is None else model.tokenizer.stop_ids
    return Settings.resolve(config, stop_ids, **given)


def models_for(
    model: Model,
    draft: Model | str | None = None,
    draft_tokens: int | None = None,
    kv_cache: str | None = None,
) -> Models:
    """What an engine should run for these settings of `generate`."""
    if kv_cache not in (None, "fp8"):
        raise JGemmaError(f'kv_cache must be "fp8" or left out, not {kv_cache!r}.')
    models = Models(Model.required(model, "generate").decoder, cache_type=kv_cache and FP8)
    if models.target.classifier:
        raise JGemmaError("This model is a classifier. Use predict.")
    if draft is None:
        if draft_tokens is not None:
            raise JGemmaError('draft_tokens needs a draft: a smaller model, or "lookup".')
        return models
    check_number("draft_tokens", guesses := _GUESSES if draft_tokens is None else draft_tokens)
    if draft == "lookup":
        return dataclasses.replace(models, guesses=guesses)
    if not isinstance(draft, Model):
        raise JGemmaError(f'draft must be what jgemma.load returns, or "lookup"; not {draft!r}.')
    if draft.decoder.drafter:
        _check_drafter(model.decoder, draft.decoder)
    ours, theirs = model.tokenizer, draft.tokenizer
    if ours and theirs and ours.encode(_PANGRAM) != theirs.encode(_PANGRAM):
        raise JGemmaError("The draft has another tokenizer. Use a model of the same family.")
    return dataclasses.replace(models, draft=draft.decoder, guesses=guesses)


def _check_drafter(target: Decoder, draft: Decoder) -> None:
    lent = [target.config.layers[index] for index in lenders(target.config)]
    theirs = {(index, x.kv_heads, x.head_size, x.window) for index, x in enumerate(lent)}
    ours = {(x.borrows, x.kv_heads, x.head_size, x.window) for x in draft.config.layers}
    if draft.config.backbone_size != target.config.hidden_size or not ours <= theirs:
        raise JGemmaError("This drafter was made for another model. Use the one of the same size.")
    if target.mesh or draft.mesh or target.dtype != draft.dtype:
        raise JGemmaError("A drafter and its model must be on one device, and of one dtype.")


def _resolve(model: Model, given: Mapping[str, Any]) -> tuple[Models, Settings]:
    settings = dict(given)
    engine = {name: settings.pop(name, None) for name in ("draft", "draft_tokens", "kv_cache")}
    return models_for(model, **engine), settings_for(model, **settings)


class Stream(Iterator[str]):
    """Yields a reply's text as it is made. Once it is over or closed, it has a `completion`."""

    def __init__(
        self, engine: Engine, request: Request, on_end: Callable[[Completion], None] | None = None
    ):
        self.reply = engine.submit(request)
        self.completion: Completion | None = None
        self._engine: Engine | None = engine
        self._on_end = on_end

    def __next__(self) -> str:
        try:
            while self._engine and not self.reply.finish_reason:
                self._engine.step()
                if text := self.reply.read():
                    return text
        except BaseException:
            self.close()
            raise
        self.close()
        raise StopIteration

    def close(self) -> None:
        """End the reply where it is."""
        engine, self._engine = self._engine, None
        if engine:
            engine.cancel(self.reply)
            self.completion = self.reply.completion()
            if self._on_end:
                self._on_end(self.completion)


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
        self._models, self._settings = _resolve(model, settings)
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


def request_of(
    model: Model,
    prompt: Any,
    settings: Settings,
    chat: bool | None = None,
    tools: Tools | None = None,
    *,
    fit: bool = True,
) -> Request:
    """With `fit`, it is checked against the model's context."""
    request = request_for(
        prompt, model.config, model.tokenizer, model.check_ids, settings, chat, tools, model.see
    )
    if fit:
        request.check_fits(model.config.context_length)
    return request


def _engine_for(
    model: Model, models: Models, requests: Sequence[Request], slots: int | None = None
) -> Engine:
    length = max(request.longest(model.config.context_length) for request in requests)
    return Engine(models, model.tokenizer, length=length, slots=slots, requests=len(requests))


def _complete(engine: Engine, requests: Sequence[Request]) -> list[Completion]:
    waiting = iter(enumerate(requests))
    places: dict[Reply, int] = {}
    done: dict[int, Completion] = {}
    shown = len(requests) > 1 and (console.is_terminal or console.is_jupyter)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, transient=True, disable=not shown) as progress:
        task = progress.add_task("Generating", total=len(requests))
        while len(done) < len(requests):
            for index, request in itertools.islice(waiting, engine.slots - len(engine.queue)):
                places[engine.submit(request)] = index
            for reply in engine.step():
                if reply.finish_reason:
                    done[places.pop(reply)] = reply.completion()
                    progress.advance(task)
    engine.free()
    return [done[index] for index in range(len(requests))]
