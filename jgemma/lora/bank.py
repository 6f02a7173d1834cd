"""Several sets of adapters on one base, with each row of a batch choosing its own.

The sets lie side by side along the rank, and a row's low-rank values are zeroed outside its set.
"""

from collections.abc import Sequence

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Int

from jgemma.errors import JGemmaError
from jgemma.lora.adapters import Module, adapted_linears, attach, projections
from jgemma.modules import Adapter, Linear
from jgemma.modules.weight import copied


def bank(models: Sequence[Module]) -> Module:
    """The first model's base with the adapters of all, of which a model may have none."""
    sets = [
        {name: x.adapters[part] for name, x, part in adapted_linears(model, "Sharing a base")}
        for model in models
    ]
    if any(adapter.magnitude is not None for each in sets for adapter in each.values()):
        raise JGemmaError("DoRA rescales the base, so it cannot share one. Serve it on its own.")
    rank = max((adapter.rank for each in sets for adapter in each.values()), default=0)
    joined = {}
    for name, linear, part in projections(models[0]):
        if any(name in each for each in sets):
            outputs, inputs = linear.part_shape(part)
            a = np.zeros((len(sets), rank, inputs), np.float32)
            b = np.zeros((outputs, len(sets), rank), np.float32)
            for index, adapter in enumerate(each.get(name) for each in sets):
                if adapter is not None:
                    a[index, : adapter.rank] = adapter.a.get_value()
                    b[:, index, : adapter.rank] = np.asarray(adapter.b.get_value()) * adapter.scale
            a, b = jax.device_put((a.reshape(-1, inputs), b.reshape(outputs, -1)))
            joined[name] = Adapter(a, b, alpha=len(a))
    return attach(models[0], joined)


def select(model: Module, choices: Int[Array, " N"], count: int) -> Module:
    """A bank of `count` sets, for `N` rows in which row `n` uses set `choices[n]`."""
    model, chosen = copied(model), jax.nn.one_hot(choices, count)
    for _, linear, _ in list(projections(model)):
        if isinstance(linear, Linear):
            linear.chosen = nnx.data(chosen)
    return model
