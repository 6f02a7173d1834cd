"""A model as two plain trees: what is trained, and what is not."""

from collections.abc import Callable
from typing import Any, NamedTuple

from flax import nnx

from jgemma.errors import JGemmaError
from jgemma.modules.weight import Module, copied
from jgemma.ops.quantized import Quantized

UNFROZEN = nnx.WithTag("unfrozen")
TRAINED = nnx.Any(nnx.LoRAParam, UNFROZEN)


class Frozen(NamedTuple):
    structure: nnx.GraphDef
    weights: nnx.State


def split(model: nnx.Module, trainable: Any = TRAINED) -> tuple[nnx.State, Frozen]:
    """The weights that match `trainable`, an NNX filter, and the rest.

    By default it matches adapters and whatever `unfreeze` has marked.
    """
    structure, *states = nnx.split(model, trainable, ...)
    return states[0], Frozen(structure, states[1])


def merge(trainable: nnx.State, frozen: Frozen) -> Any:
    """The inverse of `split`."""
    return nnx.merge(frozen.structure, trainable, frozen.weights, copy=True)


def base_weights(model: nnx.Module) -> dict[str, nnx.Variable]:
    """All but the adapters and the tower, by their paths in the decoder."""
    flat = nnx.to_flat_state(
        nnx.state(getattr(model, "decoder", model), nnx.All(nnx.Param, nnx.Not(nnx.LoRAParam)))
    )
    return {".".join(map(str, path)): variable for path, variable in flat}


def unfreeze(model: Module, chosen: Callable[[str], bool] = lambda _: True) -> Module:
    """The model with base weights marked to be trained: those whose paths are `chosen`.

    They may be given float32 values, and are then cast to the model's type where they are used.
    """
    model = copied(model)
    decoder: Any = getattr(model, "decoder", model)
    for name, variable in base_weights(model).items():
        if chosen(name) and not name.endswith("layer_scalar"):  # A constant of the checkpoint.
            if isinstance(variable.get_value(), Quantized):
                raise JGemmaError(
                    f"{name} is quantised, so it cannot be trained. Load it unquantised."
                )
            variable.set_metadata(tag="unfrozen")
            decoder.has_unfrozen = True
    return model


def freeze(model: Module) -> Module:
    """The inverse of `unfreeze`, which rounds those weights to the model's type."""
    model = copied(model)
    decoder: Any = getattr(model, "decoder", model)
    for variable in base_weights(model).values():
        if UNFROZEN((), variable):
            variable.del_metadata("tag")
            variable.set_value(variable.get_value().astype(decoder.dtype))
    decoder.has_unfrozen = False
    return model
