"""`load`, and its two parts that need no weights and no JAX."""

import dataclasses
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jgemma import text
from jgemma.config import Config
from jgemma.console import console, say
from jgemma.errors import JGemmaError
from jgemma.formats import description, hf, run
from jgemma.formats.checkpoint import float_type
from jgemma.formats.location import ADAPTER_CONFIG, Location, locate
from jgemma.formats.source import Source, fingerprint, last_modified
from jgemma.text.files import read_json

if TYPE_CHECKING:
    from jax.typing import DTypeLike

    from jgemma.api.model import Model
    from jgemma.sharding import MeshLike

Name = str | os.PathLike[str]


def load(
    source: Name,
    *,
    dtype: "DTypeLike | None" = None,
    quantize: str | None = None,
    adapter: Name | None = None,
    mesh: "MeshLike | None" = None,
    max_length: int | None = None,
    revision: str | None = None,
    token: str | None = None,
) -> "Model":
    """Load a hub model, or a folder that holds a model, a PEFT adapter, a run or an export.

    `dtype` defaults to bfloat16 on an accelerator and float32 on a CPU. `quantize` is "nf4",
    "int8" or "fp8"; a run defaults to what it was trained with. `adapter` is a PEFT folder, hub id
    or run. `mesh` is such as "fsdp=4,tensor=2"; the default uses every device. `max_length` lowers
    the context, or extends it by stretching RoPE. `revision` and `token` are for the Hub.
    """
    check_quantize(quantize)
    base, tuned = _find(source, adapter, revision, token)
    begun = _run_base(tuned)
    quantize = quantize or begun.get("quantize")
    stored_config = description.read_config(base)
    config, extended = _configured(stored_config, base, begun.get("extended"), max_length)
    companions = description.companions(base, tuned)
    generation = description.read_generation(base.folder, companions)
    with ThreadPoolExecutor(1) as thread:
        tokenizer = thread.submit(_tokenizer, base, tuned)

        def stop_if_tokenizer_failed() -> None:
            if tokenizer.done():
                tokenizer.result()

        from jgemma import backend, compile_cache, hosts, lora, sharding
        from jgemma.api.model import Model
        from jgemma.formats import factors, opening, orbax, streaming

        compile_cache.enable()
        if not hosts.leads():
            console.quiet = True
        if backend.gpu() and backend.triton_obstacle():
            say(f"Running on {backend.describe()}.")
        dtype = weight_type(dtype)
        devices = sharding.make_mesh(mesh or default_mesh(config, dtype))
        adapters = {} if tuned is None else _adapters(tuned, config)
        stop_if_tokenizer_failed()
        checkpoint = opening.open_weights(base)
        if isinstance(checkpoint, orbax.Orbax) and (saved := checkpoint.adapters()):
            if tuned is not None:
                say(f"Using the adapters of {tuned.name} in place of those in {base.name}.")
            adapters = adapters or saved
        record = Source(
            base.name,
            base.revision,
            base.folder,
            fingerprint(checkpoint, stored_config),
            adapter=None if tuned is None else tuned.folder,
            quantize=quantize,
            extended=extended,
            companions=companions,
            weights=tuple(checkpoint.paths),
            modified=last_modified(checkpoint),
            generation_json=json.dumps(generation),
        )
        if tuned is not None and run.is_run(tuned):
            run.check_base(tuned.folder, base.name, record.fingerprint)
        classifier, qat = description.read_classifier(base, checkpoint, config), None
        decoder = streaming.read_decoder(
            checkpoint, config, dtype, base.name, quantize, devices, stop_if_tokenizer_failed
        )
        record = dataclasses.replace(record, arrays=opening.base_arrays(decoder))
        if tuned is not None and run.is_run(tuned):
            decoder = run.with_trained_weights(tuned.folder, decoder)
            classifier = run.read_classifier(tuned.folder, config.hidden_size)
            qat = run.read_manifest(tuned.folder)["settings"]["qat"]
        if classifier:
            decoder = lora.with_classifier(decoder, *classifier)
        return Model(
            lora.rounded(factors.attach(decoder, adapters), qat), tokenizer.result(), record
        )


def with_adapter(model: "Model", adapter: Name, token: str | None = None) -> "Model":
    """A loaded model with this PEFT adapter or run in place of any that it had."""
    from jgemma.api.model import Model
    from jgemma.formats import factors

    tuned = _find_adapter(adapter, token)
    made = run.read_manifest(tuned.folder) if run.is_run(tuned) else None
    if made and (made["weights"] or made["labels"] or made["settings"]["qat"]):
        raise JGemmaError(f"{tuned.name} is more than adapters, so it cannot share a base.")
    if run.is_run(tuned) and model.source is not None:
        run.check_base(tuned.folder, model.source.name, model.source.fingerprint)
        if (extended := run.read_base(tuned.folder)["extended"]) != model.source.extended:
            raise JGemmaError(f"{tuned.name} needs a base loaded with max_length={extended}.")
    decoder = factors.attach(model.decoder, _adapters(tuned, model.config))
    return Model(decoder, model.tokenizer, model.source)


def _adapters(tuned: Location, config: Config) -> dict[str, Any]:
    from jgemma.formats import peft

    return run.read_adapters(tuned.folder) if run.is_run(tuned) else peft.read(tuned, config)


def load_config(
    source: Name,
    *,
    max_length: int | None = None,
    revision: str | None = None,
    token: str | None = None,
) -> Config:
    """The config that `load` would use."""
    base, tuned = _find(source, None, revision, token)
    extended = _run_base(tuned).get("extended")
    return _configured(description.read_config(base), base, extended, max_length)[0]


def stored_quantization(
    source: Name, *, revision: str | None = None, token: str | None = None
) -> str | None:
    """What `load` would hold the projections in, if it were not told."""
    base, tuned = _find(source, None, revision, token)
    return _run_base(tuned).get("quantize") or ("nf4" if description.is_4_bit(base) else None)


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
    """Where the base model is, and where its PEFT adapter or run folder is, if it has one."""
    found = locate(source, revision, token)
    if ADAPTER_CONFIG in found.files or run.is_run(found):
        if adapter is not None:
            raise JGemmaError(
                f"{found.name} is an adapter itself. Name a base model as the source."
            )
        found.fetch([ADAPTER_CONFIG])
        return found if found.files & {hf.SINGLE, hf.INDEX} else _base_of(found), found
    return found, None if adapter is None else _find_adapter(adapter, token)


def _find_adapter(adapter: Name, token: str | None) -> Location:
    tuned = locate(adapter, token=token)
    if not tuned.fetch([ADAPTER_CONFIG]) and not run.is_run(tuned):
        raise JGemmaError(
            f"{tuned.name} has no {ADAPTER_CONFIG}, so it is not a PEFT adapter, nor is it a run."
        )
    return tuned


def _base_of(adapter: Location) -> Location:
    if run.is_run(adapter):
        base = run.read_base(adapter.folder)
        name, revision = base["name"], base["revision"]
    else:
        settings = read_json(adapter.folder / ADAPTER_CONFIG)
        name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    advice = f"Name the base yourself: jgemma.load(BASE, adapter={adapter.name!r})."
    if not isinstance(name, str) or not name:
        raise JGemmaError(f"The adapter {adapter.name} does not name its base model. {advice}")
    try:
        return locate(name, None if Path(name).is_dir() else revision, adapter.token)
    except JGemmaError as error:
        raise JGemmaError(f"Cannot find the base of {adapter.name}. {error} {advice}") from None


def _tokenizer(base: Location, adapter: Location | None) -> text.Tokenizer | None:
    home = description.tokenizer_home(base, adapter)
    home.fetch(text.FILES)
    tokenizer = text.Tokenizer.from_folder(home.folder)
    if tokenizer and (vision := description.read_vision(base)):
        tokenizer.see(vision)
    return tokenizer


def _run_base(tuned: Location | None) -> dict[str, Any]:
    """What a run recorded of its base. Anything else has no such record."""
    return run.read_base(tuned.folder) if tuned is not None and run.is_run(tuned) else {}


def _configured(
    config: Config, base: Location, extended: int | None, max_length: int | None
) -> tuple[Config, int | None]:
    """The config for this context, and the length that its RoPE is stretched to, if any."""
    if max_length is not None and (type(max_length) is not int or max_length < 1):
        raise JGemmaError(f"max_length must be a positive whole number, not {max_length!r}.")
    if max_length and max_length > (extended or config.context_length):
        extended = max_length
    if extended:
        trained, config = config.context_length, description.extended_config(base.folder, extended)
        say(f"Stretching RoPE from a context of {trained:,} tokens to {extended:,}.")
    return dataclasses.replace(config, context_length=max_length or config.context_length), extended


def default_mesh(config: Config, dtype: str) -> str:
    """A whole copy on each device while that leaves most of it free, and otherwise FSDP."""
    import jax

    from jgemma import backend
    from jgemma.modules import Decoder

    if jax.device_count() == 1:
        return "data=1"
    weights = jax.tree.leaves(Decoder(config, dtype))
    size = sum(x.size * x.dtype.itemsize for x in weights)
    return "data=-1" if 3 * size < backend.free_memory() else "fsdp=-1"


def check_quantize(kind: str | None) -> None:
    if kind not in (None, "nf4", "int8", "fp8"):
        raise JGemmaError(f"quantize must be nf4, int8 or fp8, not {kind!r}.")


def weight_type(dtype: Any) -> str:
    import jax

    if dtype is None:
        return "float32" if jax.default_backend() == "cpu" else "bfloat16"
    if (name := float_type(dtype).name) == "float16":
        say("Loading in bfloat16: activations can overflow float16.")
        return "bfloat16"
    return name
