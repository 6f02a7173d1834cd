import functools

import jax
import numpy as np
import pytest

from jgemma.decode import steps
from jgemma.decode.inputs import chunk_of, cursors_of
from tests import tiny

SLOTS = 16
ARGUMENTS = {
    steps.advance: (np.ones(SLOTS, bool), np.int32(1)),
    steps.prefill: chunk_of([], 32),
    steps.fork: (np.int32(0), np.int32(1)),
}


@pytest.mark.parametrize("step", ARGUMENTS)
def test_the_cache_is_updated_in_place(step):
    decoder = steps.Models(tiny.decoder("gemma2", sliding_window=1500))
    empty = functools.partial(steps.empty, length=2048)
    state = jax.eval_shape(empty, decoder, cursors_of({}, SLOTS)[0])
    compiled = jax.jit(step, donate_argnums=1).lower(decoder, state, *ARGUMENTS[step]).compile()
    sizes = [x.size * x.dtype.itemsize for x in jax.tree.leaves(state.caches)]
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes >= sum(sizes)
    assert memory.temp_size_in_bytes < min(sizes)
