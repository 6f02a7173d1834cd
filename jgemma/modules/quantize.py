"""A decoder whose projections are held in fewer bits."""

import functools

import jax
from flax import nnx

from jgemma.modules.decoder import Decoder
from jgemma.modules.linear import Linear
from jgemma.ops.quantized import quantize


def quantized(decoder: Decoder, kind: str | None) -> Decoder:
    """Embeddings, the head and norms stay as they are. A weight may be a shape with no values."""
    decoder = jax.tree.map(lambda array: array, decoder)
    convert = functools.partial(quantize, kind=kind)
    for _, module in nnx.iter_modules(decoder):
        if kind and isinstance(module, Linear):
            weight = module.weight.get_value()
            abstract = isinstance(weight, jax.ShapeDtypeStruct)
            module.weight.set_value(
                jax.eval_shape(convert, weight) if abstract else convert(weight)
            )
    return decoder
