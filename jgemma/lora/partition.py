"""A model as two plain trees: what is trained, and what is not."""

from typing import Any, NamedTuple

from flax import nnx


class Frozen(NamedTuple):
    structure: nnx.GraphDef
    weights: nnx.State


def split(model: nnx.Module, trainable: Any = nnx.LoRAParam) -> tuple[nnx.State, Frozen]:
    """The weights that match `trainable` (an NNX filter; adapters by default), and the rest."""
    structure, *states = nnx.split(model, trainable, ...)
    return states[0], Frozen(structure, states[1])


def merge(trainable: nnx.State, frozen: Frozen) -> Any:
    """The inverse of `split`."""
    return nnx.merge(frozen.structure, trainable, frozen.weights, copy=True)
