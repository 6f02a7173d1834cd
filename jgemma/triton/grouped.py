"""A matmul in which each tile of rows meets the matrix of its own expert."""

from typing import Any

import jax
import triton
import triton.language as tl

from jgemma.triton.launch import card, launch


@triton.jit
def grouped_matmul(
    X: tl.tensor,
    Weights: tl.tensor,
    Owners: tl.tensor,
    Y: tl.tensor,
    EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BACKWARD: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """A matrix is `[OUTPUTS, INPUTS]`, or going `BACKWARD`, `[INPUTS, OUTPUTS]`."""
    owner = tl.load(Owners + tl.program_id(1)).to(tl.int64)
    rows = tl.program_id(1).to(tl.int64) * M + tl.arange(0, M)[:, None]
    outputs = tl.program_id(0) * N + tl.arange(0, N)[None, :]
    total = tl.zeros((M, N), tl.float32)
    for first in range(0, tl.where(owner < EXPERTS, INPUTS, 0), K):
        inputs = first + tl.arange(0, K)
        x = tl.load(X + rows * INPUTS + inputs[None, :], inputs[None, :] < INPUTS, 0.0)
        at = inputs[:, None] * OUTPUTS + outputs if BACKWARD else outputs * INPUTS + inputs[:, None]
        live = (inputs[:, None] < INPUTS) & (outputs < OUTPUTS)
        total = tl.dot(x, tl.load(Weights + owner * (INPUTS * OUTPUTS) + at, live, 0.0), total)
    tl.store(Y + rows * OUTPUTS + outputs, total, outputs < OUTPUTS)


def times(x: Any, weights: Any, owners: Any, backward: bool) -> Any:
    (tiles, height, inputs), outputs = x.shape, weights.shape[2 if backward else 1]
    width = 128 if height > 32 else 32  # Few rows are bound by memory, and want more programs.
    return launch(
        grouped_matmul,
        x,
        weights,
        owners,
        outputs=jax.ShapeDtypeStruct((tiles, height, outputs), x.dtype),
        grid=(triton.cdiv(outputs, width), tiles),
        stages=3 if card().is_roomy else 2,
        EXPERTS=len(weights),
        INPUTS=inputs,
        OUTPUTS=outputs,
        BACKWARD=backward,
        M=height,
        N=width,
        K=8192 // width,
    )
