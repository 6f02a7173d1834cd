"""Calculate, from shapes alone, what a training step needs of each device and of the network.

    python -m benchmarks.pods

Memory is the planner's estimate. Traffic is what each device sends in the collectives of the traced
step, if they run as rings.
"""

import jax
import jax.extend
import numpy as np

from benchmarks.workload import MODELS
from jgemma import lora, sharding
from jgemma.config import parse_config
from jgemma.data import Batch
from jgemma.modules import Decoder, layout
from jgemma.train import next_token_loss, planner
from jgemma.train.preparing import prepared
from jgemma.train.settings import Settings

LENGTH = 4096
CASES = [
    ("gemma-2-9b", False, "fsdp=8", 16e9),
    ("gemma-3-27b", True, "fsdp=16,tensor=4", 32e9),
    ("gemma-3-27b", True, "fsdp=64,tensor=4", 16e9),
]


def traffic(jaxpr, mesh):
    total = 0
    for step in jaxpr.eqns:
        total += sum(
            traffic(inner, mesh) for inner in jax.extend.core.jaxprs_in_params(step.params)
        )
        if passes := {"all_gather": 1, "reduce_scatter": 1, "psum": 2}.get(step.primitive.name):
            axes = step.params.get("axes") or step.params["axis_name"]
            sides = (
                sum(x.aval.size * x.aval.dtype.itemsize for x in side)
                for side in (step.invars, step.outvars)
            )
            total += passes * max(sides) * (1 - 1 / sharding.ways(mesh, *np.atleast_1d(axes)))
    return total


def row(model, full, sizes, memory):
    mesh = sharding.make_mesh(sizes)
    decoder = layout.shard(Decoder(parse_config(MODELS[model]), "bfloat16"), mesh)
    decoder, rows = prepared(decoder, Settings(full=full)), sharding.ways(mesh, *sharding.ROWS)
    plan = planner.plans(decoder, rows, LENGTH, int(0.95 * memory))[0]
    trainable, frozen = lora.split(decoder)
    trainable = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, "float32"), trainable)

    def loss(trainable, frozen, batch):
        return next_token_loss(lora.merge(trainable, frozen), batch, plan.recompute)[0]

    batch = Batch(*[jax.ShapeDtypeStruct((rows, LENGTH), "int32")] * 4)
    sent = traffic(jax.make_jaxpr(jax.grad(loss))(trainable, frozen, batch).jaxpr, mesh)
    return f"{model}, {'full' if full else 'LoRA'}, {sizes}: {plan} {sent / 1e9:.1f} GB sent."


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 256)
    for case in CASES:
        print(row(*case))
