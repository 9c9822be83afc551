"""Prototype augmentation and self-supervision (Zhu et al., 2021)."""

from typing import NamedTuple

import chex
import jax.numpy as jnp
import numpy as np

from spma_jax._maths.rows import safe_sqrt
from spma_jax.method import Batch, CurrentTask, Head, Layers, Phase, Setup, Terms, shared
from spma_jax.methods._shared.own_optimizer import OwnOptimizer
from spma_jax.methods._shared.prototypes import (
    blank_means,
    covariance,
    draw_old_classes,
    replay_loss,
)
from spma_jax.settings.fields import NonNegative, Positive, Weight


class Prototypes(NamedTuple):
    means: chex.Array
    radius: chex.Array  # of the noise


class Pass(OwnOptimizer[Prototypes]):
    """Replays noisy class means to the head, and holds the features near their old values.

    Paper:
      Zhu et al., 2021; Impression2805/CVPR21_PASS.

    Stores:
      Class means, and one radius: Cd + 1.

    Departures:
      - The distillation needs no second pass, so BatchNorm moves once a step.
      - The temperature of 0.1 suits only Adam and a long schedule. The configs for 224 px photos
        and `:small` set it to 1, which is the published value for ImageNet.

    Example:
      model = spma_jax.fit(Pass(), x, y).update(x_new, y_new)
    """

    class Settings(OwnOptimizer.Settings):
        optimizer = "adam"
        learning_rate = 1e-3
        batch_share = 1.0
        # Adam's learning rate in the first task; 0 takes the config's SGD.
        first_adam_rate: NonNegative = 1e-3
        temperature: Positive = 0.1  # Divides the logits.
        distillation: Weight = 10.0  # The weight of the features' drift.
        prototypes: Weight = 10.0  # The weight of the replayed means.
        rotation: bool = shared("rotation", False)

    settings: Settings

    def layers(self) -> Layers:
        return Layers(Head(temperature=self.settings.temperature))

    def first_phase(self, phase: Phase) -> Phase:
        # Under SGD, the temperature makes each step of the logits 100 times as large.
        if rate := self.settings.first_adam_rate:
            phase = phase.with_optimizer(learning_rate=rate, adam=True, clip_norm=0.0)
        return phase.replace(rotation=self.settings.rotation)

    def later_phases(self, phase: Phase) -> list[Phase]:
        return super().later_phases(phase.replace(rotation=self.settings.rotation))

    def init_memory(self, setup: Setup) -> Prototypes:
        return Prototypes(blank_means(setup), np.zeros(()))

    def loss(self, batch: Batch[Prototypes]) -> Terms:
        means, radius = batch.memory
        labels, noise = draw_old_classes(batch, means)
        # One norm for the whole batch, neither squared nor averaged, as the published weight needs.
        squared = jnp.square(batch.features - batch.old_features).sum(where=batch.mask[:, None])
        replay = replay_loss(batch, means[labels] + radius * noise, labels)
        return {
            "cross_entropy": batch.cross_entropy(batch.seen_classes),
            "prototypes": self.settings.prototypes * replay,
            "distillation": self.settings.distillation * safe_sqrt(squared),
        }

    def end_task(self, task: CurrentTask[Prototypes]) -> Prototypes:
        features, radius = task.features(augmented=True), task.memory.radius
        if task.old_network is None:
            classes = (features[task.labels == label] for label in np.unique(task.labels))
            radius = np.sqrt(np.mean([covariance(rows).diagonal() for rows in classes]))
        return Prototypes(task.memory.means + task.class_means(features), radius)
