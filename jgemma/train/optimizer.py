"""The optimiser that a run's settings name."""

import functools
import inspect
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jgemma.errors import JGemmaError
from jgemma.train.settings import Settings
from jgemma.train.starts import first_halves


def optimizer_for(settings: Settings) -> optax.GradientTransformation:
    """Its numbers are state and not constants, so one compiled step serves every choice of them."""
    make = settings.optimizer
    if isinstance(make, str):
        make = getattr(optax, make, None)
    if not callable(make) or "learning_rate" not in (takes := inspect.signature(make).parameters):
        raise JGemmaError(
            "optimizer must name one in optax, such as lion, or be a function of `learning_rate` "
            f"that returns one; not {settings.optimizer!r}."
        )
    if settings.weight_decay and "weight_decay" not in takes:
        raise JGemmaError(f"The optimizer {settings.optimizer!r} takes no weight_decay.")

    def build(learning_rate: Any, decay: Any, max_norm: Any) -> Any:
        inner = make(
            learning_rate=learning_rate,
            **{"weight_decay": decay} if "weight_decay" in takes else {},
        )
        own_rate = optax.stateless(functools.partial(_scale_base_weights, settings.modules_share))
        mask = [optax.stateless(first_halves)] if settings.init == "pissa" else []
        return optax.chain(*mask, optax.clip_by_global_norm(max_norm), inner, own_rate, *mask)

    return optax.inject_hyperparams(build, hyperparam_dtype=jnp.float32)(0.0, 0.0, 1.0)


def _scale_base_weights(share: float, updates: Any, _: Any) -> Any:
    """In a `lora.Stacked`, they are all that is not in `stacks` or in the classifier."""

    def scaled(path: Any, update: Any) -> Any:
        name = jax.tree_util.keystr(path)
        return update if "stacks" in name or "classifier" in name else update * share

    return updates if share == 1 else jax.tree.map_with_path(scaled, updates)
