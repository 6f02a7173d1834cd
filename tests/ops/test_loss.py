import jax
import jax.numpy as jnp
import pytest

from jgemma.ops.loss import log_probs
from tests.ops import cases


@pytest.mark.parametrize("softcap", [None, 3.0])
def test_chunks_give_the_values_and_gradients_of_whole_logits(softcap):
    chunked, whole, inputs = cases.log_probs(37, 16, 101, softcap)
    hidden, head = (x.astype(jnp.float32) for x in inputs)
    cases.assert_close_to_float32(chunked, whole, (hidden, head), 1e-5)
    frozen_head = (lambda x, f=f: f(x, head) for f in (chunked, whole))
    cases.assert_close_to_float32(*frozen_head, (hidden,), 1e-5)


def test_logits_never_exist_whole():
    rows, vocabulary = 16384, 262144
    shapes = [jax.ShapeDtypeStruct((n, 64), jnp.float32) for n in (rows, vocabulary)]
    gradient = jax.grad(lambda *inputs: log_probs(*inputs, chunk=128).sum())
    compiled = jax.jit(gradient).lower(*shapes, jnp.zeros(rows, jnp.int32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < rows * vocabulary * 4 / 20
