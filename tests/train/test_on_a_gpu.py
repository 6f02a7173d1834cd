"""The whole step through the Triton kernels, against the same step in float32."""

import dataclasses

import jax
import numpy as np
import pytest

from jgemma import lora
from jgemma.data import Batch
from jgemma.train import Recompute, planner
from jgemma.train.settings import Settings
from jgemma.train.tuner import Tuner
from tests import tiny

pytestmark = pytest.mark.gpu
SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "vocab_size": 4096}


def first_step(decoder, recompute):
    tokens = np.random.default_rng(0).integers(3, 400, (2, 333), np.int32)
    segments = 1 + (np.arange(333, dtype=np.int32) >= np.array([[100], [333]], np.int32))
    positions = np.arange(333) - 100 * (segments - 1)
    tuner = Tuner(lora.add(decoder), Settings())
    plan = planner.plans(lora.add(decoder), 2, 333, 2**40)[0]
    tuner.compile(dataclasses.replace(plan, recompute=recompute))
    batch = Batch(*(x.astype(np.int32) for x in (tokens, positions, segments, np.roll(tokens, -1))))
    return jax.device_get(tuner.step(batch, 1e-3))


@pytest.mark.parametrize(
    "recompute",
    [Recompute(), Recompute(2, True, offload=True, offload_tables=True, mlp_tile=256)],
    ids=["plain", "last resorts"],
)
def test_a_step_on_packed_rows(recompute):
    decoder = tiny.decoder("gemma2", "bfloat16", query_pre_attn_scalar=1024, **SIZES)
    exact = tiny.decoder("gemma2", "float32", query_pre_attn_scalar=1024, **SIZES)
    np.testing.assert_allclose(first_step(decoder, recompute), first_step(exact, Recompute()), 1e-2)
