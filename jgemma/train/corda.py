"""Adapters that start along what the data uses most: CorDA (Yang et al., 2024)."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jgemma import backend, hosts, lora, sharding
from jgemma.errors import JGemmaError
from jgemma.formats import factors
from jgemma.modules import Decoder, Recompute
from jgemma.modules.weight import copied
from jgemma.ops.matmul import einsum
from jgemma.train.course import Course
from jgemma.train.starts import cancelled, directions, matrix_of

_CALIBRATION_TOKENS = 16384
_CALIBRATION_ROW = 2048
_SPARE_DIRECTIONS = 16
_ROUNDS = 3


def oriented(course: Course) -> Decoder:
    """CorDA, in the mode that previews the data.

    With C the covariance of a projection's inputs, the adapter starts as the part of W that lies
    along the first left singular vectors of W C. They are found by subspace iteration, so that no
    C is ever held.
    """
    decoder, rows = course.decoder, _calibration(course)
    if sharding.ways(decoder.mesh, "tensor") > 1:
        raise JGemmaError(
            "CorDA needs each projection's inputs whole, so leave tensor out of mesh."
        )
    found, chosen = factors.extract(decoder), list(lora.adapted_linears(decoder, "corda"))
    random = np.random.default_rng(0)
    probes: dict[str, Any] = {}
    for name, linear, part in chosen:
        wanted = directions(found[name].rank // 2, matrix_of(linear, part), name, "corda")
        width = min(wanted + _SPARE_DIRECTIONS, *linear.part_shape(part))
        probes[name] = random.standard_normal((linear.part_shape(part)[1], width), np.float32)

    def times_covariance(probes: dict[str, Any]) -> dict[str, Any]:
        shares = (_times_covariance(probes, decoder, row) for row in rows)
        total = functools.reduce(functools.partial(jax.tree.map, jnp.add), shares)
        return {name: x / jnp.abs(x).max() for name, x in total.items()}

    for _ in range(_ROUNDS):
        probes = times_covariance(probes)
        bases = {
            x: jnp.linalg.qr(einsum("oi,ik->ok", matrix_of(linear, part), probes[x]))[0]
            for x, linear, part in chosen
        }
        probes = times_covariance(
            {
                x: einsum("oi,ok->ik", matrix_of(linear, part), bases[x])
                for x, linear, part in chosen
            }
        )
    for name, linear, part in chosen:
        rank, alpha = found[name].rank, found[name].alpha
        turn = np.linalg.svd(np.asarray(probes[name]), full_matrices=False).Vh[: rank // 2]
        left = np.asarray(bases[name]) @ turn.T
        right = np.asarray(einsum("oi,or->ri", matrix_of(linear, part), left)) * rank / alpha  # type: ignore[arg-type]
        roots = np.sqrt(np.linalg.norm(right, axis=1))
        found[name] = cancelled(right / roots[:, None], left * roots, alpha)
    return factors.attach(decoder, found)


def _calibration(course: Course) -> list[np.ndarray]:
    """The text of the first batches as rows with no padding: tokens, positions and segments."""
    found = np.zeros((3, 0), np.int32)
    for step in range(1, course.schedule.steps + 1):
        batch = jax.tree.map(hosts.everywhere, course.batch(step, lambda: course.decoder)[0])
        is_text = (batch.segments > 0) & (batch.tokens >= 0)
        found = np.hstack(
            [found, [batch.tokens[is_text], batch.positions[is_text], batch.segments[is_text]]]
        )
        if found.shape[1] >= _CALIBRATION_TOKENS:
            break
    found[2] = np.cumsum(found[1] == 0)
    ways = (
        sharding.ways(course.decoder.mesh, *sharding.ROWS),
        sharding.ways(course.decoder.mesh, "sequence"),
    )
    length = min(_CALIBRATION_ROW, found.shape[1] // ways[0]) // ways[1] * ways[1]
    count = min(found.shape[1], max(_CALIBRATION_TOKENS, length * ways[0])) // (length * ways[0])
    return list(
        found[:, : count * ways[0] * length].reshape(3, count, ways[0], length).swapaxes(0, 1)
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Probe:
    """It changes no input. The gradient of its `vectors` is the covariance times them."""

    vectors: tuple[Array, ...]

    def __call__(self, x: Array) -> Array:
        return _probed(x, self.vectors)


@jax.custom_vjp
def _probed(x: Float[Array, "N In"], vectors: tuple[Array, ...]) -> Array:
    return x


def _probe_backward(saved: Any, dx: Array) -> Any:
    x, vectors = saved[0].astype(jnp.float32), saved[1]
    return dx, tuple(einsum("ni,nk->ik", x, einsum("ni,ik->nk", x, each)) for each in vectors)


_probed.defvjp(lambda x, vectors: (x, (x, vectors)), _probe_backward)


@functools.partial(jax.jit, compiler_options=backend.COMPILER_OPTIONS)
@jax.grad
def _times_covariance(probes: dict[str, Array], decoder: Decoder, row: Array) -> Array:
    decoder = copied(decoder)
    for name, linear, _ in lora.adapted_linears(decoder, "corda"):
        before = linear.dropout.vectors if linear.dropout else ()
        linear.dropout = nnx.data(_Probe((*before, probes[name])))
    return decoder(*row, Recompute(len(decoder.layers))).astype(jnp.float32).sum()  # type: ignore[call-arg]
