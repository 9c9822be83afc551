"""`gatf_lora`, which is ours: a closed-form head on a backbone that goes on learning.

LoRA trains on every task. After each, an affine map is fitted from the old features of that
task's images to the new ones, and carries the stored means and covariance of LDA along.
"""

from typing import Any

import jax
import jax.numpy as jnp

from spma_jax import losses
from spma_jax.incremental.methods.lda import Lda
from spma_jax.incremental.methods.pooled import Pooled, moved, with_rows
from spma_jax.incremental.strategy import HeadKind, IncrementalMethodSettings
from spma_jax.method import Batch, CurrentTask
from spma_jax.settings.fields import Fraction, Weight
from spma_jax.settings.run import Settings as RunSettings
from spma_jax.training.programs import is_on


class GatfLora(Lda):
    class Settings(IncrementalMethodSettings):
        shrinkage: Fraction = 0.0  # The identity's share of the covariance; 0 estimates the best.
        balanced: bool = True  # Keeps a small class from taking the others' examples.
        anchoring: Weight = 1.0  # The weight of the features' drift, over their mean square.
        map_ridge: Weight = 1.0  # Pulls the map to the identity; relative to the mean square.
        head: HeadKind = "cosine"  # Trains each task, and is not used to classify.

        keeps_sums = True

        def _demands(self, settings: RunSettings) -> dict[str, Any]:
            return {} if settings.model.trainable == "adapter" else {"model.trainable": "lora"}

    def loss(self, batch: Batch) -> dict[str, jax.Array]:
        if not is_on(self.settings.anchoring):
            return super().loss(batch)
        old = batch.old_features
        drift = losses.manifold_anchoring_loss(batch.features, old, where=batch.mask)
        size = losses.manifold_anchoring_loss(jnp.zeros_like(old), old, where=batch.mask)
        return super().loss(batch) | {"anchoring": self.settings.anchoring * drift / size}

    def end_task(self, task: CurrentTask) -> dict[str, Any]:
        classes, features = Pooled.of(task.memory), task.features()
        if task.old_network is not None:
            classes = moved(classes, task.features(old=True), features, self.settings.map_ridge)
        return self.solved(with_rows(classes, features, task.labels))
