"""The optimiser that a run's settings name."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from jgemma import lora
from jgemma.errors import JGemmaError
from jgemma.train.settings import CANCELLED_STARTS, Settings


@dataclasses.dataclass(frozen=True)
class Optimizer:
    make: Callable[..., optax.GradientTransformation]
    base_share: float
    """The learning rate of base weights trained beside adapters, over the adapters'."""
    halved: bool
    """Whether only the first half of each adapter's rank is trained."""

    @classmethod
    def of(cls, settings: Settings) -> "Optimizer":
        make = settings.optimizer
        if isinstance(make, str):
            make = getattr(optax, make, None)
        if not callable(make) or not _takes(make, "learning_rate"):
            raise JGemmaError(
                "optimizer must name one in optax, such as lion, or be a function of "
                f"`learning_rate` that returns one; not {settings.optimizer!r}."
            )
        if settings.weight_decay and not _takes(make, "weight_decay"):
            raise JGemmaError(f"The optimizer {settings.optimizer!r} takes no weight_decay.")
        return cls(make, settings.modules_share, settings.init in CANCELLED_STARTS)

    def transformation(self) -> optax.GradientTransformation:
        """Its numbers are state and not constants, so one compiled step serves every choice."""

        def build(learning_rate: Any, decay: Any, max_norm: Any) -> Any:
            decays = {"weight_decay": decay} if _takes(self.make, "weight_decay") else {}
            inner = _on_gradients_alone(self.make(learning_rate=learning_rate, **decays))
            mask = [_by_role(_first_half)] if self.halved else []
            own_rate = _by_role(lambda role, x: x * self.base_share if role == "base" else x)
            return optax.chain(*mask, optax.clip_by_global_norm(max_norm), inner, own_rate, *mask)

        return optax.inject_hyperparams(build, hyperparam_dtype=jnp.float32)(0.0, 0.0, 1.0)


def _takes(function: Callable[..., Any], name: str) -> bool:
    return name in inspect.signature(function).parameters


def _on_gradients_alone(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    def update(updates: Any, state: Any, params: Any = None) -> Any:
        try:
            return inner.update(updates, state, params)
        except TypeError as error:
            raise JGemmaError(
                f"The optimizer failed on the gradients and weights ({error}). One that also "
                "needs the loss, as a line search does, cannot be used."
            ) from error

    return optax.GradientTransformation(inner.init, update)


def _by_role(change: Callable[[str, Array], Array]) -> optax.GradientTransformation:
    return optax.stateless(lambda updates, _: lora.Stacked.map_roles(change, updates))


def _first_half(role: str, update: Array) -> Array:
    if (axis := {"a": 1, "b": 2}.get(role)) is None:
        return update
    places = jax.lax.broadcasted_iota(jnp.int32, update.shape, axis)
    return jnp.where(2 * places < update.shape[axis], update, 0)
