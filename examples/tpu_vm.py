"""LoRA with a loop and a loss of your own, on one device or on every host of a pod.

    python examples/tpu_vm.py google/gemma-3-4b-it chats.jsonl tuned-lora

docs/devices.md has the commands that launch it on a pod, where it needs `--pod`.
"""

import sys

import jax
import jax.numpy as jnp
import optax

import jgemma
from jgemma import data, lora, train

LENGTH = 512


def focal_loss(model, batch):
    """Cross-entropy that spends less on the tokens that the model already knows."""
    everything = train.Recompute(layers=len(model.config.layers))
    hidden = model.hidden(
        batch.tokens, positions=batch.positions, segments=batch.segments, recompute=everything
    )
    log_probs = model.decoder.log_probs(hidden, batch.labels)  # Zero where nothing is scored.
    return -jnp.sum((1 - jnp.exp(log_probs)) * log_probs), jnp.sum(batch.labels >= 0)


def main(source, rows, out, *flags):
    if "--pod" in flags:
        jax.distributed.initialize()
    model = jgemma.load(source, mesh="fsdp=-1")
    trainable, frozen = lora.split(lora.add(model, rank=16))
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(2e-4))
    step, state = train.make_step(focal_loss, optimizer), optimizer.init(trainable)

    # Every host makes the same batches, and each device computes its own rows of them.
    examples = data.prepare(rows, model.tokenizer, max_length=LENGTH)
    for batch in data.batches(data.pack(examples, length=LENGTH), jax.device_count()):
        trainable, state, metrics = step(trainable, state, frozen, batch)
        if jax.process_index() == 0:
            print(f"loss {metrics.loss:.4f}")
    jgemma.export(lora.merge(trainable, frozen), out, format="peft")


if __name__ == "__main__":
    main(*sys.argv[1:])
