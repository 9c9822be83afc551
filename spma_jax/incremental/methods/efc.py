"""Elastic feature consolidation (Magistri et al., 2024)."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from spma_jax._maths.rows import HIGHEST, product
from spma_jax.incremental.methods import prototypes
from spma_jax.incremental.methods.prototypes import draw_old_classes, replay_loss
from spma_jax.incremental.strategy import OptimizerSettings
from spma_jax.method import Batch, CurrentTask, Method, Setup
from spma_jax.settings.fields import Fraction, Positive, Rate, Weight, one_of

_JITTER = 1e-5


class Efc(Method):
    class Settings(OptimizerSettings):
        optimizer: Annotated[str, one_of("sgd", "adam")] = "adam"
        learning_rate: Rate = 1e-4
        batch_share: Positive = 0.25
        milestones: tuple[Fraction, ...] = ()
        penalty: Weight = 10.0  # The weight of the drift that changes old predictions.
        damping: Weight = 0.1  # The weight of any drift.
        sigma: Positive = 0.2  # The width of the kernel that moves the old means.

        rotates_first_task = frozen_norms = True

    def init_memory(self, setup: Setup) -> dict[str, Any]:
        return {
            "means": prototypes.blank_means(setup),
            "factors": prototypes.blank_matrices(setup),  # of each class's covariance
            "importance": np.zeros((setup.feature_dim, setup.feature_dim)),
        }

    def loss(self, batch: Batch) -> dict[str, jax.Array]:
        means, factors = batch.memory["means"], batch.memory["factors"]
        labels, noise = draw_old_classes(batch, means)
        drawn = means[labels] + jnp.einsum("nij,nj->ni", factors[labels], noise, precision=HIGHEST)
        seen = batch.old_classes | batch.new_classes
        # Each class so far counts equally.
        old_share = batch.old_classes.sum() / seen.sum()
        balanced = old_share * replay_loss(batch, drawn, labels)
        balanced += (1 - old_share) * batch.cross_entropy(seen)

        drift = batch.features - batch.old_features
        pull = self.settings.penalty * product(drift, batch.memory["importance"])
        penalty = batch.mean(jnp.sum((pull + self.settings.damping * drift) * drift, axis=1))
        return super().loss(batch) | {"balanced": balanced, "penalty": penalty}

    def end_task(self, task: CurrentTask) -> dict[str, Any]:
        means, factors, old = task.memory["means"], task.memory["factors"], task.old_classes
        features = task.features(augmented=True)
        if old.any():
            before = task.features(old=True, augmented=True)
            nearness = _nearness(means[old], before, task.memory["importance"])
            means[old] += prototypes.weighted_drift(
                nearness / (2 * self.settings.sigma**2), before, features
            )
        for label in np.flatnonzero(task.new_classes):
            rows = features[task.labels == label]
            spread = prototypes.covariance(rows) + _JITTER * np.eye(rows.shape[1])
            means[label], factors[label] = rows.mean(0), np.linalg.cholesky(spread)
        head, seen = task.network.params["head"], old | task.new_classes
        importance = feature_matrix(features, head["kernel"][:, seen], head["bias"][seen])
        return {"means": means, "factors": factors, "importance": importance}


def feature_matrix(features: np.ndarray, kernel: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """The Fisher information of the head's predictions about the features, over the rows."""
    chances = scipy.special.softmax(features @ kernel + bias, axis=1)
    return kernel @ (np.diag(chances.mean(0)) - chances.T @ chances / len(chances)) @ kernel.T


def _nearness(means: np.ndarray, features: np.ndarray, metric: np.ndarray) -> np.ndarray:
    """Minus the squared distances under `metric`, scaled to span 1 over all classes and rows."""
    squared = np.sum(means @ metric * means, axis=1)[:, None] - 2 * means @ metric @ features.T
    squared += np.sum(features @ metric * features, axis=1)
    return -squared / (np.ptp(squared) or 1)
