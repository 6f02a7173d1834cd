"""Group relative policy optimisation (Shao et al., 2024), with one update for each rollout."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgemma.data import Batch
from jgemma.errors import JGemmaError
from jgemma.modules import Decoder, Recompute
from jgemma.train.sft import token_scores


def policy_loss(
    decoder: Decoder, batch: Any, recompute: Recompute | None = None, *, beta: float
) -> Any:
    """`batch.values` holds each token's advantage, and then the reference's log-probability."""
    scores, (advantages, reference) = (
        token_scores(decoder, batch, recompute, shared=True),
        jnp.unstack(batch.values, axis=-1),
    )
    # The policy is the one that drew the samples, so this ratio is 1 and is never clipped.
    terms = -jnp.exp(scores - jax.lax.stop_gradient(scores)) * advantages
    if beta:
        terms += beta * (jnp.exp(reference - scores) - (reference - scores) - 1)
    return jnp.where(batch.labels >= 0, terms, 0).sum(), jnp.sum(batch.labels >= 0)


def grouped(
    prompts: Sequence[np.ndarray],
    replies: Sequence[Sequence[list[int]]],
    values: np.ndarray,
    length: int,
) -> Batch:
    """A row for each prompt: all but its last token, and then each reply after that token."""
    tokens, positions, segments = np.zeros((3, len(prompts), length), np.int32)
    labels, spread = np.full_like(tokens, -1), np.zeros(tokens.shape, np.float32)
    for row, (prompt, group) in enumerate(zip(prompts, replies, strict=True)):
        shared = end = len(prompt) - 1
        tokens[row, :end], positions[row, :end], segments[row, :end] = prompt[:-1], range(end), 1
        for sample, reply in enumerate(group):
            at = row, slice(end, end := end + len(reply))
            tokens[at], labels[at] = [prompt[-1], *reply[:-1]], reply
            positions[at], segments[at] = range(shared, shared + len(reply)), sample + 2
            spread[at] = values[row, sample]
    return Batch(tokens, positions, segments, labels, values=spread)


def advantages(rewards: np.ndarray) -> np.ndarray:
    """For `[prompts, samples]`. A group whose rewards are all equal teaches nothing."""
    return (rewards - rewards.mean(1, keepdims=True)) / (
        rewards.std(1, ddof=1, keepdims=True) + 1e-4
    )


def rewards_of(
    functions: Sequence[Callable[..., Any]], columns: Mapping[str, list[Any]]
) -> np.ndarray:
    """The sum of the functions' rewards. None is a function's way of abstaining."""
    count = len(columns["completions"])
    total = np.zeros(count)
    for function in functions:
        name = getattr(function, "__name__", repr(function))
        try:
            values = list(function(**columns))
        except Exception as error:
            raise JGemmaError(f"The reward function {name} raised {error!r}.") from error
        if len(values) != count:
            raise JGemmaError(
                f"The reward function {name} gave {len(values)} rewards for {count} completions."
            )
        for value, completion in zip(values, columns["completions"], strict=True):
            if value is not None and not (
                isinstance(value, numbers.Real | np.bool_) and math.isfinite(value)
            ):
                raise JGemmaError(
                    f"The reward function {name} gave {value!r} for {completion!r:.200}."
                )
        total += [float(value or 0) for value in values]
    return total
