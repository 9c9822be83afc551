"""The optimizers that a phase of training can have."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from spma_jax.networks.architectures import Params
from spma_jax.settings.fields import Rate, Section, Weight, share_of

# Returns whether the parameter at a path, such as ("network", ...), stands still in an epoch.
IsHeld = Callable[[tuple[str, ...], jax.Array], jax.Array | bool]


class Sgd(Section):
    """SGD with clipping, decay and momentum. Its learning rate falls tenfold at each milestone."""

    learning_rate: Rate
    milestones: tuple[int, ...] = ()  # epochs, from 0
    momentum: float = 0.9
    weight_decay: Weight = 0.0
    clip_norm: float = 0.0  # 0 for none
    head_rate_factor: Rate = 1.0
    method_rate_factor: Rate = 1.0  # for the parameters of `init_params`
    adam: bool = False  # in place of the momentum
    # Columns of the head with no gradient get no decay, as if each task had a head of its own.
    spares_idle_heads: bool = False
    cosine_epochs: int = 0  # over which the learning rate falls along a cosine instead

    def build(self, hold: optax.GradientTransformation) -> optax.GradientTransformation:
        return optax.chain(
            _given("gradient_norm", self._clipped) if self.clip_norm else optax.identity(),
            optax.stateless(self._decayed),
            hold,
            optax.scale_by_adam() if self.adam else optax.trace(self.momentum),
            # Reading the epoch, and not a step count, lets tasks of any size share one step.
            _given("epoch", self._scaled),
        )

    def _clipped(self, gradients: Params, norm: jax.Array) -> Params:
        factor = self.clip_norm / jnp.maximum(norm, self.clip_norm)
        return jax.tree.map(lambda part: factor.astype(part.dtype) * part, gradients)

    def _decayed(self, gradients: Any, params: optax.Params | None) -> Params:
        decayed = optax.tree.add_scale(gradients, self.weight_decay, params)
        if self.spares_idle_heads:
            is_used = jnp.any(gradients["head"]["kernel"] != 0, axis=0)
            decayed["head"] = {
                name: is_used * part if part.ndim else part
                for name, part in decayed["head"].items()
            }
        return decayed

    def _scaled(self, updates: Params, epoch: jax.Array) -> Params:
        decay = 0.1 ** sum(epoch >= milestone for milestone in self.milestones)
        if self.cosine_epochs:
            decay = optax.cosine_decay_schedule(1.0, self.cosine_epochs)(epoch)
        factors = {"head": self.head_rate_factor, "method": self.method_rate_factor}
        return {
            name: optax.tree.scale(-(self.learning_rate * decay) * factors.get(name, 1), part)
            for name, part in updates.items()
        }


class AdamW(Section):
    learning_rate: Rate
    weight_decay: Weight = 0.0


# An optax transformation is used as it is.
Optimizer: TypeAlias = Sgd | AdamW | optax.GradientTransformation


def milestone_epochs(epochs: int, shares: tuple[float, ...]) -> tuple[int, ...]:
    """Returns the epochs at those fractions of a phase, of which none is the first epoch."""
    return tuple(max(share_of(epochs, share), 1) for share in shares)


def built(optimizer: Optimizer, is_held: IsHeld, holds_norms: bool) -> optax.GradientTransformation:
    """Returns the optimizer as optax's. `holds_norms` holds the backbone's scales and offsets."""

    def held(updates: Params, epoch: jax.Array) -> Params:
        paths = [_names(path) for path, _ in jax.tree.leaves_with_path(updates)]
        norms = {path[:-1] for path in paths if path[-1] == "scale"}

        def scaled(path: tuple[str, ...], update: jax.Array) -> jax.Array:
            is_norm = path[0] == "network" and path[:-1] in norms and path[-1] in ("scale", "bias")
            is_still = (holds_norms and is_norm) | is_held(path, epoch)
            return jnp.where(is_still, 0.0, 1.0).astype(update.dtype) * update

        return jax.tree.map_with_path(lambda path, a: scaled(_names(path), a), updates)

    if isinstance(optimizer, Sgd):
        return optimizer.build(_given("epoch", held))
    if isinstance(optimizer, AdamW):
        optimizer = optax.adamw(optimizer.learning_rate, weight_decay=optimizer.weight_decay)

    def update(
        gradients: Any, state: optax.OptState, params: optax.Params | None = None, **values: Any
    ) -> Any:
        # Held twice, since weight decay would move a parameter that has no gradient.
        updates: Any
        updates, state = optimizer.update(held(gradients, values["epoch"]), state, params)
        return held(updates, values["epoch"]), state

    return optax.GradientTransformationExtraArgs(optimizer.init, update)


def _names(path: jax.tree_util.KeyPath) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _given(
    name: str, change: Callable[[Params, jax.Array], Params]
) -> optax.GradientTransformation:
    """Returns a transformation of the updates by a value that the step hands to its optimizer."""

    def update(updates: Any, state: optax.OptState, params: object = None, **values: Any) -> Any:
        return change(updates, values[name]), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)
