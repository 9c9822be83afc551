"""Prototype augmentation and self-supervision (Zhu et al., 2021)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from spma_jax._maths.rows import safe_sqrt
from spma_jax.config.baselines import PassPreset
from spma_jax.methods.baselines.baseline import Baseline, Recipe
from spma_jax.methods.baselines.prototypes import blank_means, covariance
from spma_jax.methods.baselines.replay import draw_old_classes, replay_loss
from spma_jax.methods.contexts import Batch, FinishedTask, Setup
from spma_jax.models.embedding import Head


class Pass(Baseline):
    preset: PassPreset

    @property
    def recipe(self) -> Recipe:
        head = Head(temperature=self.preset.temperature)
        return Recipe(head, rotates_first_task=True, rotates_later_tasks=True)

    def init_memory(self, setup: Setup) -> dict[str, Any]:
        return {"means": blank_means(setup), "radius": np.zeros(())}

    def loss(self, batch: Batch) -> dict[str, jax.Array]:
        means, radius = batch.memory["means"], batch.memory["radius"]
        labels, noise = draw_old_classes(batch, means)
        # One norm for the whole batch, neither squared nor averaged, as the published weight needs.
        squared = jnp.square(batch.features - batch.old_features).sum(where=batch.mask[:, None])
        replay = replay_loss(batch, means[labels] + radius * noise, labels)
        return {
            "cross_entropy": batch.cross_entropy(batch.old_classes | batch.new_classes),
            "prototypes": self.preset.prototypes * replay,
            "distillation": self.preset.distillation * safe_sqrt(squared),
        }

    def end_task(self, task: FinishedTask) -> dict[str, Any]:
        features, radius = task.features(augmented=True), task.memory["radius"]
        if task.old_network is None:
            classes = (features[task.labels == label] for label in np.unique(task.labels))
            radius = np.sqrt(np.mean([covariance(rows).diagonal() for rows in classes]))
        return {"means": task.memory["means"] + task.class_means(features), "radius": radius}
