"""How GATF's family trains its network: with a projection, and a distiller that holds it back."""

from typing import cast

import flax.linen as nn
import jax
import numpy as np

from spma_jax import gaussians, losses
from spma_jax.method import (
    Batch,
    CurrentTask,
    Layers,
    Method,
    MethodSettings,
    Params,
    Phase,
    Role,
    Setup,
    Terms,
    Weighted,
    is_on,
    jitted,
    shared,
)
from spma_jax.networks.draws import drawn, undrawn
from spma_jax.networks.layers import Dense
from spma_jax.settings.fields import Count, Positive, Rate, Weight


class Distilled(Method):
    class Settings(MethodSettings):
        anchoring: Weight = 5.0  # The weight of the distiller's error.
        feature_dim: Count = shared("model.feature_dim", 64)
        rotation: bool = shared("rotation", False, Role.RUN_ONLY)
        anti_collapse: Weight = shared("anti_collapse")
        anti_collapse_beta: Positive = shared("anti_collapse_beta", when=lambda s: s.anti_collapse)
        expansion: Count = shared("transport.expansion")
        rate_factor: Rate = shared("transport.rate_factor")

    settings: Settings
    counters_drift = adds_to_known_classes = True
    holdout_examples = 100

    def layers(self) -> Layers:
        return Layers(projection=self.settings.feature_dim, keeps_head=False)

    def first_phase(self, phase: Phase) -> Phase:
        return self._without_collapse(phase).replace(rotation=self.settings.rotation)

    def later_phases(self, phase: Phase) -> list[Phase]:
        phase = self._without_collapse(phase).replace(softmax_over="task")
        return [
            phase.with_optimizer(
                method_rate_factor=self.settings.rate_factor, spares_idle_heads=False
            )
        ]

    def init_params(self, setup: Setup) -> Params:
        return {"distiller": self.fresh_map(setup.key, setup.feature_dim)}

    def fresh_map(self, key: jax.Array, dim: int) -> Params:
        shapes = jax.eval_shape(
            lambda: undrawn(FeatureMap(self.settings.expansion * dim), (dim,), 0)
        )
        return drawn(shapes, np.asarray(jax.random.key_data(key)))["params"]

    def loss(self, batch: Batch) -> Terms:
        if not is_on(weight := self.settings.anchoring):
            return super().loss(batch)
        restored = feature_map(batch.params["distiller"], batch.features)
        error = losses.manifold_anchoring_loss(restored, batch.old_features, where=batch.mask)
        return super().loss(batch) | {"anchoring": Weighted(weight, error)}

    def _without_collapse(self, phase: Phase) -> Phase:
        if not (weight := self.settings.anti_collapse):
            return phase
        return phase.replace(
            anti_collapse=weight, anti_collapse_beta=self.settings.anti_collapse_beta
        )


class FeatureMap(nn.Module):
    """An MLP from one feature space to another: the distiller, or GATF's residual."""

    hidden: int

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        hidden = nn.gelu(Dense(self.hidden, name="first")(features), approximate=False)
        return Dense(features.shape[-1], name="last")(hidden)


def feature_map(params: Params, features: jax.Array) -> jax.Array:
    module = FeatureMap(len(params["first"]["bias"]))
    return cast(jax.Array, module.apply({"params": params}, features))


def plain_views(task: CurrentTask, old: bool = False) -> np.ndarray:
    """Returns (views, n, d) features of the examples, and of their mirrors if training flips."""
    views = (False, True) if task.is_mirrored else (False,)
    return np.stack([task.features(old=old, mirrored=mirrored) for mirrored in views])


def task_gaussians(
    task: CurrentTask, covariance: str = "full", rank: int = 16
) -> gaussians.ClassGaussians:
    """Returns the Gaussians of the task's classes."""
    views, spare = plain_views(task).astype(np.float32), (0, task.capacity - len(task.labels))
    features = np.concatenate(np.pad(views, ((0, 0), spare, (0, 0))))
    labels = np.tile(np.pad(task.labels, spare, constant_values=-1), len(views))
    return jitted(fitted, len(task.new_classes), covariance, rank)(features, labels)


def fitted(
    classes: int, covariance: str, rank: int, features: jax.Array, labels: jax.Array
) -> gaussians.ClassGaussians:
    return gaussians.fit_gaussians(
        features, labels, num_classes=classes, covariance=covariance, rank=rank
    )
