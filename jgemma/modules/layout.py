"""Where each weight lies on a mesh, which follows from the names of its axes."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
from flax import nnx
from jax.sharding import PartitionSpec as P

from jgemma import sharding
from jgemma.modules.linear import Linear
from jgemma.modules.weight import Module, copied, spec_of
from jgemma.ops.quantized import Quantized

_TENSOR_AXES = ("kv_heads", "heads", "mlp", "vocab", "experts")


def laid_out(decoder: Module, mesh: Any) -> Module:
    """The decoder with a place on `mesh` for each weight. No array moves."""
    decoder = copied(decoder)
    decoder.mesh = mesh  # type: ignore[attr-defined]
    tensor, fsdp = sharding.ways(mesh, "tensor"), sharding.ways(mesh, "fsdp")
    for group in _groups(decoder):
        # A layer's projections are split together or not at all.
        named = [(x, at) for x in group for at, axis in enumerate(x.axes) if axis in _TENSOR_AXES]
        splits = tensor > 1 and all(_divides(variable, at, tensor) for variable, at in named)
        for variable in group:
            split = [
                "tensor" if splits and axis in _TENSOR_AXES else None for axis in variable.axes
            ]
            free = (
                at for at, axis in enumerate(variable.axes) if not split[at] and axis != "slots"
            )
            chosen = next((at for at in free if _divides(variable, at, fsdp, whole=True)), None)
            if fsdp > 1 and chosen is not None and "embed" in variable.axes:
                split[chosen] = "fsdp"
            variable.set_metadata(split=tuple(split))
    return decoder


def shard(decoder: Module, mesh: Any) -> Module:
    """The decoder moved to `mesh`. A weight that is only a shape gets its sharding."""
    decoder = laid_out(decoder, mesh)
    for _, variable in nnx.iter_graph(decoder):
        if isinstance(variable, nnx.Variable):
            variable.set_value(jax.tree.map(_put, variable.get_value(), shardings(variable, mesh)))
    return decoder


def shardings(variable: nnx.Variable, mesh: Any, value: Any = None) -> Any:
    """One for each array of a variable, or of a `value` for it. Adapters are whole everywhere."""
    one = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
    return jax.tree.map(lambda spec: sharding.on(mesh, spec) or one, _specs(variable, value))


def local_specs(decoder: Module) -> Module:
    """The decoder's tree, with what each device sees of each array."""
    specs = jax.tree.map(lambda _: P(), decoder)
    for (_, ours), (_, real) in zip(nnx.iter_graph(specs), nnx.iter_graph(decoder), strict=True):
        if isinstance(real, nnx.Variable):
            ours.set_value(_specs(real))
    for _, linear in nnx.iter_modules(specs):
        if isinstance(linear, Linear):
            *outputs, inputs = (axis == "tensor" for axis in linear.weight.split)
            for adapter in linear.adapters.values():
                adapter.a.set_value(P(None, "tensor" if inputs else None))
                adapter.b.set_value(P("tensor" if any(outputs) else None))
                if adapter.magnitude is not None:
                    adapter.magnitude.set_value(adapter.b.get_value())
    return specs


def _groups(decoder: nnx.Module) -> Iterator[list[nnx.Variable]]:
    for _, module in nnx.iter_modules(decoder):
        members = vars(module).values()
        linears = [x for x in members if isinstance(x, Linear)]
        yield [x for linear in linears for x in (linear.weight, linear.bias) if x is not None]
        if not isinstance(module, Linear):
            yield from ([x] for x in members if isinstance(x, nnx.Variable) and hasattr(x, "axes"))


def _divides(variable: nnx.Variable, at: int, parts: int, whole: bool = False) -> bool:
    """Whether each of its arrays splits there. Unless it must be `whole`, one may be shared."""
    value = variable.get_value()
    if not isinstance(value, Quantized):
        return value.shape[at] % parts == 0
    scales = value.scales.shape[at] if value.scales.ndim else parts
    shared = not whole and value.kind == "int8" and at == value.codes.ndim - 1
    return value.codes.shape[at] % parts == 0 and (scales % parts == 0 or shared)


def _specs(variable: nnx.Variable, value: Any = None) -> Any:
    value = variable.get_value() if value is None else value
    spec = spec_of(variable) if hasattr(variable, "split") else P()
    if not isinstance(value, Quantized):
        return spec
    scales = {"nf4": spec, "int8": P(*spec[:-1]), "fp8": P()}[value.kind]
    return dataclasses.replace(value, codes=spec, scales=scales)  # type: ignore[arg-type]


def _put(array: Any, where: Any) -> Any:
    if isinstance(array, jax.ShapeDtypeStruct):
        return array.update(sharding=where)
    return jax.device_put(array, where)
