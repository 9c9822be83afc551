"""The optimizer of the incremental protocol."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, path_aware_map

from spma_jax.settings.fields import NamedRates, Rate, Weight, share_of


@dataclass(frozen=True)
class Optimizer:
    """Clips, decays, adds momentum and steps, with a rate that falls tenfold at each milestone."""

    learning_rate: Rate
    milestones: tuple[int, ...]  # epochs, from 0
    momentum: float
    weight_decay: Weight
    clip_norm: float  # 0 for none
    rate_factors: NamedRates = ()  # for entries of the params, by name
    adam: bool = False  # in place of the momentum
    frozen_norms: bool = False  # holds BatchNorm's scales and offsets still
    # Columns of the head with no gradient get no decay, as if each task had a head of its own.
    spares_idle_heads: bool = False
    cosine_epochs: int = 0  # over which the rate falls along a cosine instead

    _holds_settings = True

    @classmethod
    def of(cls, given: Any, epochs: int, momentum: float) -> "Optimizer":
        """From the config's fields, or from those of the same names in a method's settings."""
        # However short a run, its first epoch has the full rate.
        milestones = tuple(max(share_of(epochs, share), 1) for share in given.milestones)
        rest = given.weight_decay, given.clip_norm, (("head", given.head_rate_factor),)
        cosine_epochs = epochs if getattr(given, "cosine_decay", False) else 0
        milestones = () if cosine_epochs else milestones
        return cls(given.learning_rate, milestones, momentum, *rest, cosine_epochs=cosine_epochs)

    def build(self, is_frozen: Callable[[str, jax.Array], Any]) -> optax.GradientTransformation:
        """`is_frozen(name, epoch)` holds an entry of the params still, decay and momentum too."""

        def clip(gradients: Any, norm: jax.Array) -> Any:
            factor = self.clip_norm / jnp.maximum(norm, self.clip_norm)
            return jax.tree.map(lambda part: factor.astype(part.dtype) * part, gradients)

        def decay(gradients: dict[str, Any], params: Any) -> dict[str, Any]:
            decayed = optax.tree.add_scale(gradients, self.weight_decay, params)
            if self.spares_idle_heads:
                is_used = jnp.any(gradients["head"]["kernel"] != 0, axis=0)
                decayed["head"] = {
                    name: is_used * part if part.ndim else part
                    for name, part in decayed["head"].items()
                }
            return decayed

        def hold(updates: dict[str, Any], epoch: jax.Array) -> dict[str, Any]:
            if self.frozen_norms:
                updates = updates | {"network": _without_norms(updates["network"])}
            return {
                name: optax.tree.scale(jnp.where(is_frozen(name, epoch), 0.0, 1.0), part)
                for name, part in updates.items()
            }

        def step(updates: Any, epoch: jax.Array) -> Any:
            drops = sum(epoch >= milestone for milestone in self.milestones)
            rate, factors = self.learning_rate * 0.1**drops, dict(self.rate_factors)
            if self.cosine_epochs:
                rate = self.learning_rate * optax.cosine_decay_schedule(1.0, self.cosine_epochs)(
                    epoch
                )
            return {
                name: optax.tree.scale(-rate * factors.get(name, 1), part)
                for name, part in updates.items()
            }

        return optax.chain(
            _given("gradient_norm", clip) if self.clip_norm else optax.identity(),
            optax.stateless(decay),
            _given("epoch", hold),
            optax.scale_by_adam() if self.adam else optax.trace(self.momentum),
            # Reading the epoch, and not a step count, lets tasks of any size share one step.
            _given("epoch", step),
        )


def _without_norms(updates: Any) -> Any:
    norms = {path[:-1] for path in flatten_dict(updates) if path[-1] == "scale"}

    def held(path: tuple[Any, ...], update: jax.Array) -> jax.Array:
        is_norm = path[:-1] in norms and path[-1] in ("scale", "bias")
        return jnp.zeros_like(update) if is_norm else update

    return path_aware_map(held, updates)


def _given(name: str, change: Callable[[Any, jax.Array], Any]) -> optax.GradientTransformation:
    """Changes the updates by a value that the step hands to its optimizer."""

    def update(updates: Any, state: Any, params: Any = None, **values: Any) -> tuple[Any, Any]:
        return change(updates, values[name]), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)
