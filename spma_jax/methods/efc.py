"""Elastic feature consolidation (Magistri et al., 2024)."""

from typing import NamedTuple

import chex
import jax.numpy as jnp
import numpy as np
import scipy

from spma_jax._maths.rows import HIGHEST, product
from spma_jax.method import Batch, CurrentTask, Phase, Role, Setup, Terms, shared
from spma_jax.methods._shared import prototypes
from spma_jax.methods._shared.own_optimizer import OwnOptimizer
from spma_jax.methods._shared.prototypes import draw_old_classes, replay_loss
from spma_jax.settings.fields import Positive, Weight

_JITTER = 1e-5


class Prototypes(NamedTuple):
    means: chex.Array
    factors: chex.Array  # of each class's covariance
    importance: chex.Array  # (d, d), of the drift in each direction


class Efc(OwnOptimizer[Prototypes]):
    """Penalises the drift that would change old predictions, and replays Gaussians of old classes.

    Paper:
      Magistri et al., 2024; simomagi/elastic_feature_consolidation.

    Stores:
      Class Gaussians, and one matrix: C(d² + d) + d².

    Departures:
      - It weighs 64 Gaussian samples and this batch by their numbers of classes. That gives the
        source's balance on average, with one pass.
      - The head has a bias.

    Example:
      model = spma_jax.fit(Efc(), x, y).update(x_new, y_new)
    """

    class Settings(OwnOptimizer.Settings):
        optimizer = "adam"
        learning_rate = 1e-4
        batch_share = 0.25
        milestones = ()
        penalty: Weight = 10.0  # The weight of the drift that changes old predictions.
        damping: Weight = 0.1  # The weight of any drift.
        sigma: Positive = 0.2  # The width of the kernel that moves the old means.
        rotation: bool = shared("rotation", False, Role.RUN_ONLY)

    settings: Settings

    def first_phase(self, phase: Phase) -> Phase:
        return phase.replace(rotation=self.settings.rotation)

    def later_phases(self, phase: Phase) -> list[Phase]:
        return super().later_phases(phase.replace(frozen_statistics=True, frozen_norms=True))

    def init_memory(self, setup: Setup) -> Prototypes:
        importance = np.zeros((setup.feature_dim, setup.feature_dim))
        return Prototypes(
            prototypes.blank_means(setup), prototypes.blank_matrices(setup), importance
        )

    def loss(self, batch: Batch[Prototypes]) -> Terms:
        means, factors, importance = batch.memory
        labels, noise = draw_old_classes(batch, means)
        drawn = means[labels] + jnp.einsum("nij,nj->ni", factors[labels], noise, precision=HIGHEST)
        seen = batch.seen_classes
        # Each class so far counts equally.
        old_share = batch.old_classes.sum() / seen.sum()
        balanced = old_share * replay_loss(batch, drawn, labels)
        balanced += (1 - old_share) * batch.cross_entropy(seen)

        drift = batch.features - batch.old_features
        pull = self.settings.penalty * product(drift, importance)
        penalty = batch.mean(jnp.sum((pull + self.settings.damping * drift) * drift, axis=1))
        return super().loss(batch) | {"balanced": balanced, "penalty": penalty}

    def end_task(self, task: CurrentTask[Prototypes]) -> Prototypes:
        (means, factors, importance), old = task.memory, task.old_classes
        features = task.features(augmented=True)
        if old.any():
            before = task.features(old=True, augmented=True)
            nearness = _nearness(means[old], before, importance)
            means[old] += prototypes.weighted_drift(
                nearness / (2 * self.settings.sigma**2), before, features
            )
        for label in np.flatnonzero(task.new_classes):
            rows = features[task.labels == label]
            spread = prototypes.covariance(rows) + _JITTER * np.eye(rows.shape[1])
            means[label], factors[label] = rows.mean(0), np.linalg.cholesky(spread)
        head, seen = task.network.params["head"], old | task.new_classes
        importance = feature_matrix(features, head["kernel"][:, seen], head["bias"][seen])
        return Prototypes(means, factors, importance)


def feature_matrix(features: np.ndarray, kernel: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Returns the Fisher information of the head's predictions about the features."""
    chances = scipy.special.softmax(features @ kernel + bias, axis=1)
    return kernel @ (np.diag(chances.mean(0)) - chances.T @ chances / len(chances)) @ kernel.T


def _nearness(means: np.ndarray, features: np.ndarray, metric: np.ndarray) -> np.ndarray:
    """Returns minus the squared distances under `metric`, scaled to span 1 altogether."""
    squared = np.sum(means @ metric * means, axis=1)[:, None] - 2 * means @ metric @ features.T
    squared += np.sum(features @ metric * features, axis=1)
    return -squared / (np.ptp(squared) or 1)
