"""A decoder whose projections are held in fewer bits."""

import functools

import jax
from flax import nnx

from jgemma.modules.decoder import Decoder
from jgemma.modules.weight import copied
from jgemma.ops.quantized import quantize


def quantized(decoder: Decoder, kind: str | None) -> Decoder:
    """Embeddings, the head and norms stay as they are. A weight may be a shape with no values."""
    decoder = copied(decoder)
    convert = functools.partial(quantize, kind=kind)
    for _, variable in nnx.iter_graph(decoder) if kind else ():
        if isinstance(variable, nnx.Variable) and is_projection(variable):
            weight = variable.get_value()
            abstract = isinstance(weight, jax.ShapeDtypeStruct)
            variable.set_value(jax.eval_shape(convert, weight) if abstract else convert(weight))
    return decoder


def is_projection(variable: nnx.Variable) -> bool:
    """Whether it is a matrix of attention, of the MLP or of the experts."""
    axes = getattr(variable, "axes", ())
    return "embed" in axes and len(axes) > 2
