"""`finetune`."""

import contextlib
import dataclasses
import datetime
import os
import shutil
import time
from pathlib import Path
from typing import Any

from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jgemma import hosts, lora, sharding
from jgemma.api.examples import examples_for, with_images
from jgemma.api.loading import check_quantize, default_mesh, weight_type
from jgemma.api.model import Model
from jgemma.config import Config
from jgemma.console import say
from jgemma.data import Data, Examples, length_limit
from jgemma.errors import JGemmaError
from jgemma.formats import run as stored
from jgemma.formats.opening import has_weights_of
from jgemma.modules import Decoder, layout
from jgemma.modules.quantize import quantized
from jgemma.train.loop import train
from jgemma.train.planner import Plan, plans
from jgemma.train.run import open_run
from jgemma.train.schedule import Schedule, default_batch_size, lay_out
from jgemma.train.settings import Settings
from jgemma.train.tuner import Tuner, memory_limit

DEFAULT_RANK = 16


def finetune(model: Model, data: Data, *, out: str | os.PathLike[str], **settings: Any) -> Model:
    """Train LoRA adapters on `data`, or every weight if `full`, and return the tuned model.

    `model` is left as it was, and one that has adapters goes on training those. `out` is the run
    folder. If it already holds this run, training goes on from its last checkpoint.
    docs/finetuning.md lists the settings.
    """
    chosen = Settings.checked(**settings)
    decoder = with_adapters(Model.required(model, "finetune").decoder, chosen)
    folder = Path(out).expanduser().resolve()
    with (
        open_run(folder, chosen) as run,
        contextlib.closing(Tuner(decoder, chosen, model.decoder)) as tuner,
    ):
        # Some templates print the date, which must not change when a run goes on after midnight.
        date = run.manifest["data"]["date"] if run.manifest else datetime.date.today().isoformat()
        examples = examples_for(model, data, chosen.max_length, datetime.date.fromisoformat(date))
        if run.manifest and not chosen.batch_size:  # The default depends on the devices.
            chosen = dataclasses.replace(chosen, batch_size=run.manifest["schedule"]["batch_size"])
        schedule, batches = lay_out(examples, chosen, sharding.ways(decoder.mesh, *sharding.ROWS))
        batches = with_images(batches, model, examples.images)
        manifest = _manifest(model, chosen, schedule, examples, date, tuner)
        run.check_continues(manifest)
        if run.last_step:
            tuner.trainable, tuner.state = run.restore(tuner.trainable, tuner.state)
        if run.last_step >= schedule.steps:
            say(f"The run in {folder} is finished. More steps or epochs would extend it.")
        else:
            if run.last_step:
                say(f"Going on from step {run.last_step}.")
            say(f"Compiling for {Model(decoder).kernels}.")
            start = time.perf_counter()
            fitted = tuner.fit(schedule.batch_size, schedule.length, batches[0])
            say(f"{fitted} Compiled in {time.perf_counter() - start:.0f} s.")
            run.begin(manifest)
            _keep_adapter_files(model, folder)
            train(tuner, batches, schedule, run)
    return Model(tuner.decoder(), model.tokenizer, model.source)


def plan(
    config: Config,
    *,
    dtype: DTypeLike | None = None,
    quantize: str | None = None,
    mesh: sharding.MeshLike | None = None,
    **settings: Any,
) -> Plan:
    """How `finetune` would run full rows on a model of this config, with no weights or data.

    With `memory_limit`, it is for a device of that size even if this machine has less.
    """
    chosen = Settings.checked(**settings)
    check_quantize(quantize)
    devices = sharding.make_mesh(mesh or default_mesh(config, weight_type(dtype)))
    decoder = layout.shard(quantized(Decoder(config, weight_type(dtype)), quantize), devices)
    decoder = with_adapters(decoder, chosen)
    length = length_limit(chosen.max_length, config.context_length)
    batch_size = chosen.batch_size or default_batch_size(
        length, devices=sharding.ways(devices, *sharding.ROWS)
    )
    return plans(decoder, batch_size, length, chosen.memory_limit or memory_limit(chosen))[0]


def with_adapters(decoder: Decoder, settings: Settings) -> Decoder:
    if settings.full:
        if lora.split(decoder, nnx.LoRAParam)[0]:
            decoder = lora.fold(decoder)
        decoder = lora.unfreeze(decoder)
        if sharding.ways(mesh := decoder.mesh, "data") == 1:
            return decoder
        # Copies of the optimiser's state would fill every device.
        shape = 1, -1, *mesh.devices.shape[2:]
        return layout.shard(decoder, Mesh(mesh.devices.reshape(shape), sharding.AXES))
    if not lora.split(decoder)[0]:
        rank = settings.rank or DEFAULT_RANK
        return lora.add(decoder, rank, settings.alpha, settings.targets, settings.seed)
    if given := settings.adapter_choices:
        raise JGemmaError(
            f"This model is being trained in a way that fixes {given[0]}. Leave it out to go on, "
            "or export the model as hf and tune that for new adapters."
        )
    return decoder


def _manifest(
    model: Model, settings: Settings, schedule: Schedule, data: Examples, date: str, tuner: Tuner
) -> dict[str, Any]:
    base = dict.fromkeys(("name", "revision", "fingerprint", "quantize"))
    if model.source is not None and has_weights_of(model.source, model.decoder):
        base = {key: getattr(model.source, key) for key in base}
    else:
        say(
            "These base weights were made or changed in memory, so the run folder alone will not "
            "load. Export the model that finetune returns."
        )
    return {
        "version": stored.VERSION,
        "base": base,
        "settings": dataclasses.asdict(settings) | {"batch_size": schedule.batch_size},
        "schedule": dataclasses.asdict(schedule),
        "data": {"fingerprint": data.fingerprint, "date": date},
        "adapters": tuner.layout,
        "weights": tuner.unfrozen,
    }


def _keep_adapter_files(model: Model, folder: Path) -> None:
    """A tokenizer that came with a loaded adapter is not in the base, so the run keeps it."""
    source = model.source
    for path in source.companions if source else ():
        if source and hosts.leads() and path.parent == source.adapter != folder:
            shutil.copyfile(path, folder / path.name)
