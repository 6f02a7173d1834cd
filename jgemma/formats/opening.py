"""Opening a model's weights in whichever format they are, and opening them again to export."""

import weakref
from typing import Any

import jax

from jgemma import lora
from jgemma.config import Config
from jgemma.errors import JGemmaError
from jgemma.formats import bitsandbytes, hf, orbax
from jgemma.formats.checkpoint import StoredCheckpoint
from jgemma.formats.current import Current
from jgemma.formats.description import read_config
from jgemma.formats.location import Location, locate
from jgemma.formats.source import Source, fingerprint
from jgemma.modules import Decoder


def open_weights(location: Location) -> StoredCheckpoint:
    stored = orbax.Orbax(location) if orbax.MANIFEST in location.files else hf.read(location)
    return bitsandbytes.FourBit(stored) if bitsandbytes.is_4_bit(stored) else stored


def reopen(source: Source) -> tuple[StoredCheckpoint, Config]:
    """The checkpoint that a model was loaded from, if it is still the same one."""
    if gone := [path for path in (source.folder, *source.companions) if not path.exists()]:
        raise changed(source, f"{gone[0]} is gone.")
    try:
        location = locate(source.folder)
        checkpoint, config = open_weights(location), read_config(location)
    except JGemmaError as error:
        raise changed(source, str(error)) from None
    if fingerprint(checkpoint, config) != source.fingerprint:
        raise changed(source, "Its config or its weights are different.")
    return checkpoint, config


def base_arrays(decoder: Decoder) -> tuple[weakref.ref[Any], ...]:
    return tuple(map(weakref.ref, jax.tree.leaves(lora.split(decoder)[1])))


def has_weights_of(source: Source, decoder: Decoder) -> bool:
    """Whether a decoder's base weights are still those that were loaded."""
    if [id(ref()) for ref in source.arrays] == [id(ref()) for ref in base_arrays(decoder)]:
        return True
    return not Current(decoder, reopen(source)[0]).changed


def changed(source: Source, how: str) -> JGemmaError:
    return JGemmaError(
        f"{source.name} has changed since the model was loaded from it. {how} An export is "
        "checked against it and copies from it, so put it back as it was and export again."
    )
