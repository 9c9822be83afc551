"""What the methods with a closed-form head share: a frozen backbone, and a memory of sums."""

from typing import Any

import jax
import jax.numpy as jnp

from spma_jax._maths.rows import product, unit_rows
from spma_jax.incremental.strategy import HeadKind, IncrementalMethodSettings
from spma_jax.method import Query
from spma_jax.settings.run import Settings
from spma_jax.system.errors import UsageError


class ClosedFormSettings(IncrementalMethodSettings):
    adapt: bool = False  # Trains what `model.trainable` names on the first task, before it freezes.
    head: HeadKind = "cosine"  # Trains that task, and is then thrown away.

    frozen_backbone = True
    keeps_sums = True

    @property
    def trains_backbone(self) -> bool:
        return self.adapt

    def _idle_fields(self) -> tuple[str, ...]:
        return () if self.adapt else ("head",)

    def _demands(self, settings: Settings) -> dict[str, Any]:
        if self.adapt and settings.model.trainable == "none":
            raise UsageError("adapt=True has nothing to train: set model.trainable=adapter or lora")
        return super()._demands(settings)


def linear_scores(features: jax.Array, query: Query) -> jax.Array:
    """By the memory's (classes, d) `weights` and its `biases`."""
    return product(features, query.memory["weights"].T) + query.memory.get("biases", 0)


def mean_cosines(features: jax.Array, means: jax.Array, counts: jax.Array, fair: bool) -> jax.Array:
    """The cosine with each class mean: a familiarity whose scale outlasts updates.

    The mean of few examples is noisy, and so lies further from its class. `fair` allows for that.
    """
    cosines = product(unit_rows(features), unit_rows(means).T)
    if fair:
        cosines = 1 - (1 - cosines) * jax.lax.rsqrt(1 + 1 / jnp.maximum(counts, 1))
    return jnp.where(counts > 0, cosines, -1)
