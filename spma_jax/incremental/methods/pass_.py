"""Prototype augmentation and self-supervision (Zhu et al., 2021)."""

from dataclasses import replace
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from spma_jax._maths.rows import safe_sqrt
from spma_jax.incremental.methods.prototypes import (
    blank_means,
    covariance,
    draw_old_classes,
    replay_loss,
)
from spma_jax.incremental.strategy import OptimizerSettings
from spma_jax.incremental.task_training import TaskTraining
from spma_jax.method import Batch, CurrentTask, Method, Setup
from spma_jax.networks.architectures import Head
from spma_jax.settings.fields import NonNegative, Positive, Rate, Weight, one_of


class Pass(Method):
    class Settings(OptimizerSettings):
        optimizer: Annotated[str, one_of("sgd", "adam")] = "adam"
        learning_rate: Rate = 1e-3
        batch_share: Positive = 1.0
        first_adam_rate: NonNegative = 1e-3  # Trains the first task by Adam; 0 by the config's SGD.
        temperature: Positive = 0.1  # Divides the logits.
        distillation: Weight = 10.0  # The weight of the features' drift.
        prototypes: Weight = 10.0  # The weight of the replayed means.

        rotates_first_task = rotates_later_tasks = True

        def make_head(self) -> Head:
            return Head(temperature=self.temperature)

        def _first_training(self, training: TaskTraining) -> TaskTraining:
            if not (rate := self.first_adam_rate):
                return training
            # Under SGD, the temperature makes each step of the logits 100 times as large.
            adam = replace(
                training.optimizer_settings, learning_rate=rate, adam=True, clip_norm=0.0
            )
            return replace(training, optimizer_settings=adam)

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
            "prototypes": self.settings.prototypes * replay,
            "distillation": self.settings.distillation * safe_sqrt(squared),
        }

    def end_task(self, task: CurrentTask) -> dict[str, Any]:
        features, radius = task.features(augmented=True), task.memory["radius"]
        if task.old_network is None:
            classes = (features[task.labels == label] for label in np.unique(task.labels))
            radius = np.sqrt(np.mean([covariance(rows).diagonal() for rows in classes]))
        return {"means": task.memory["means"] + task.class_means(features), "radius": radius}
