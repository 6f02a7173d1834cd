"""From the arguments of a verb that generates to what the engine takes."""

import dataclasses
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jgemma import hosts
from jgemma.api.model import Model
from jgemma.decode import Engine, Models, Request, Settings
from jgemma.decode.drafting import lenders
from jgemma.decode.prompts import request_for
from jgemma.decode.request import check_number
from jgemma.errors import JGemmaError
from jgemma.modules import Decoder
from jgemma.ops.quantized import FP8

Tools = Sequence[Mapping[str, Any]]
_GUESSES = 3
_PANGRAM = "The quick brown fox jumps over 12 lazy dogs."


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


def resolved(model: Model, given: Mapping[str, Any]) -> tuple[Models, Settings]:
    settings = dict(given)
    engine = {name: settings.pop(name, None) for name in ("draft", "draft_tokens", "kv_cache")}
    return models_for(model, **engine), settings_for(model, **settings)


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


def engine_for(
    model: Model, models: Models, requests: Sequence[Request], slots: int | None = None
) -> Engine:
    length = max(request.longest(model.config.context_length) for request in requests)
    return Engine(models, model.tokenizer, length=length, slots=slots, requests=len(requests))
