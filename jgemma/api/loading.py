"""`load`, and its two parts that need no weights and no JAX."""

import dataclasses
import json
import os
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from jgemma import text
from jgemma.config import Config
from jgemma.console import say
from jgemma.errors import JGemmaError
from jgemma.formats import description
from jgemma.formats.location import Location, locate
from jgemma.formats.source import Source, fingerprint, last_modified

if TYPE_CHECKING:
    from jax.typing import DTypeLike

    from jgemma.api.model import Model

Name = str | os.PathLike[str]


def load(
    source: Name,
    *,
    dtype: "DTypeLike | None" = None,
    adapter: Name | None = None,
    max_length: int | None = None,
    revision: str | None = None,
    token: str | None = None,
) -> "Model":
    base, tuned = _find(source, adapter, revision, token)
    stored_config = description.read_config(base)
    config = _limited(stored_config, max_length)
    companions = description.companions(base, tuned)
    generation = description.read_generation(base.folder, companions)
    with ThreadPoolExecutor(1) as thread:
        tokenizer = thread.submit(_tokenizer, base, tuned)

        from jgemma.api.model import Model
        from jgemma.formats import hf, streaming

        dtype = _weight_type(dtype)
        checkpoint = hf.read(base)
        decoder = streaming.read_decoder(checkpoint, config, dtype, base.name)
        record = Source(
            base.name,
            base.revision,
            base.folder,
            fingerprint(checkpoint, stored_config),
            adapter=None if tuned is None else tuned.folder,
            companions=companions,
            modified=last_modified(checkpoint),
            generation_json=json.dumps(generation),
        )
        return Model(decoder, tokenizer.result(), record)


def load_config(
    source: Name,
    *,
    max_length: int | None = None,
    revision: str | None = None,
    token: str | None = None,
) -> Config:
    """The config that `load` would use."""
    base, _ = _find(source, None, revision, token)
    return _limited(description.read_config(base), max_length)


def load_tokenizer(
    source: Name,
    *,
    adapter: Name | None = None,
    revision: str | None = None,
    token: str | None = None,
) -> text.Tokenizer | None:
    """The tokenizer that `load` would use, or None if the model has none."""
    return _tokenizer(*_find(source, adapter, revision, token))


def _find(
    source: Name, adapter: Name | None, revision: str | None, token: str | None
) -> tuple[Location, Location | None]:
    """Where the base model is, and where its PEFT adapter is, if it has one."""
    return locate(source, revision, token), None


def _tokenizer(base: Location, adapter: Location | None) -> text.Tokenizer | None:
    home = description.tokenizer_home(base, adapter)
    home.fetch(text.FILES)
    return text.Tokenizer.from_folder(home.folder)


def _limited(config: Config, max_length: int | None) -> Config:
    if max_length is None:
        return config
    if isinstance(max_length, bool) or not isinstance(max_length, int) or max_length < 1:
        raise JGemmaError(f"max_length must be a positive whole number, not {max_length!r}.")
    if max_length > config.context_length:
        raise JGemmaError(
            f"max_length is {max_length:,}, but this model's context is {config.context_length:,} "
            "tokens. Ask for that many or fewer."
        )
    return dataclasses.replace(config, context_length=max_length)


def _weight_type(dtype: Any) -> str:
    import jax

    from jgemma.formats.checkpoint import float_type

    if dtype is None:
        return "float32" if jax.default_backend() == "cpu" else "bfloat16"
    if (name := float_type(dtype).name) == "float16":
        say("Loading in bfloat16: activations can overflow float16.")
        return "bfloat16"
    return name
