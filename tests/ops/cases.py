"""Each fused operation as a function, its XLA definition, and random inputs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jgemma.ops import experts, heads, loss, mlp, norm, sparse, streams

STYLE = norm.NormStyle(1.0, 1e-6)


def draw(*shape, scale=1.0, dtype=jnp.bfloat16):
    values = np.random.default_rng([*shape, int(scale * 1000)]).normal(0, scale, shape)
    return jnp.asarray(values.astype(jnp.bfloat16).astype(dtype))


def stream(rows, size, branch, post, scalar):
    return norm.Stream(
        draw(rows, size),
        draw(rows, size, scale=3) if branch else None,
        draw(size, scale=0.3) if post else None,
        draw(1) if scalar else None,
    )


def add_and_norm(rows, size, branch, post, pre, scalar=False):
    *inputs, constant = stream(rows, size, branch, post, scalar)
    return (
        lambda x, gain: norm.add_and_norm(norm.Stream(*x, constant), gain, STYLE),
        lambda x, gain: norm.definition(STYLE, norm.Stream(*x, constant), gain),
        (inputs, draw(size, scale=0.4) if pre else None),
    )


def as_heads(q, k, v):
    """The `Heads` that split into these."""
    fused = jnp.concatenate(
        [q.reshape(*k.shape[:3], -1, q.shape[3]), k[..., None, :], v[..., None, :]], axis=3
    )
    half = jnp.ones((*q.shape[:2], q.shape[3] // 2))
    return heads.Heads(fused, heads.Rotation(half, 0 * half), None, heads.HeadStyle(STYLE))


def split_heads(length, kv_heads, group, size, normed, key_slots=2, value_norm=False):
    style = heads.HeadStyle(STYLE, key_slots, value_norm)
    angles = draw(2, length, size // 2, scale=3, dtype=jnp.float32)
    rotation = heads.Rotation(jnp.cos(angles), jnp.sin(angles))
    gains = (
        (draw(size, scale=0.3), draw(size, scale=0.4))[: 1 + bool(key_slots)] if normed else None
    )
    return (
        lambda fused, gains: heads.split_heads(fused, rotation, gains, style),
        lambda fused, gains: heads.definition(style, fused, rotation, gains),
        (draw(2, length, kv_heads, group + key_slots, size), gains),
    )


def gate(rows, width, rank, activation):
    thin = functools.partial(draw, scale=0.2, dtype=jnp.float32)
    adapters = (draw(rows, 2, rank), thin(2, width, rank), thin(rank, width)) if rank else None
    fused = functools.partial(mlp.gate, activation=activation)
    inputs = draw(rows, 2, width, scale=2), adapters
    return fused, functools.partial(mlp.definition, activation), inputs


def sparse_gate(rows, width):
    fused, plain = (
        functools.partial(f, 1.645, False) for f in (sparse.sparse_gate, sparse.definition)
    )
    return fused, plain, (draw(rows, 2, width, scale=2),)


def mixed_streams(rows, size, outputs, others):
    shares = draw(2, rows, outputs, 4 + others, dtype=jnp.float32)
    inputs = (
        shares,
        draw(2, rows, 4, size),
        *(draw(2, rows, size, scale=n + 2) for n in range(others)),
    )
    return streams.mixed, lambda shares, x, *rest: streams.definition(shares, x, rest), inputs


def log_probs(rows, size, vocabulary, softcap):
    labels = jnp.asarray(np.random.default_rng(0).integers(-vocabulary, vocabulary, rows))

    def whole(hidden, head):
        logits = loss.softcapped(jnp.matmul(hidden, head.T, precision="highest"), softcap)
        return jnp.where(labels >= 0, jax.nn.log_softmax(logits)[jnp.arange(rows), labels], 0)

    chunked = functools.partial(loss.log_probs, labels=labels, softcap=softcap, chunk=rows // 4)
    return chunked, whole, (draw(rows, size), draw(vocabulary, size, scale=size**-0.5))


def mixture(rows, size, width, count, active, rank=0):
    chosen = np.argsort(np.random.default_rng(0).random((rows, count + 1)))[:, :active]
    chosen[0, 0] = -1  # As where another device has that expert.

    def every_expert(x, shares, weights, updates):
        gate_up, down = (
            w if pair is None else w + jnp.matmul(*pair[::-1], precision="highest")
            for w, pair in zip(weights, updates, strict=True)
        )
        gate, up = jnp.split(jnp.einsum("nd,efd->nef", x, gate_up, precision="highest"), 2, -1)
        y = jnp.einsum("nef,edf->ned", jax.nn.gelu(gate) * up, down, precision="highest")
        return (y * (jax.nn.one_hot(chosen, count) * shares[..., None]).sum(1)[..., None]).sum(1)

    def routed(x, shares, weights, updates):
        return experts.mixed(x, shares, jnp.asarray(chosen), *weights, "gelu", updates)

    weights = draw(count, 2 * width, size, scale=size**-0.5), draw(count, size, width, scale=0.1)
    thin = functools.partial(draw, count, scale=0.1, dtype=jnp.float32)
    updates = [(thin(rank, w.shape[2]), thin(w.shape[1], rank)) if rank else None for w in weights]
    shares = draw(rows, active, dtype=jnp.float32)
    return routed, every_expert, (draw(rows, size), shares, weights, updates)


def with_gradients(function):
    """Outputs, and gradients for cotangents that are the same in any type."""

    def run(*inputs):
        outputs, pullback = jax.vjp(function, *inputs)
        cotangents = jax.tree.map(lambda y: draw(*y.shape, scale=0.7, dtype=y.dtype), outputs)
        return outputs, pullback(cotangents)

    return run


def assert_close_to_float32(fused, definition, inputs, tolerance=1e-2):
    wide = jax.tree.map(lambda x: x.astype(jnp.float32), inputs)
    got, want = jax.jit(with_gradients(fused))(*inputs), jax.jit(with_gradients(definition))(*wide)
    for (path, ours), theirs in zip(
        jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True
    ):
        error = np.linalg.norm(np.float32(ours) - np.asarray(theirs)) / np.linalg.norm(theirs)
        assert error < tolerance, jax.tree_util.keystr(path)
