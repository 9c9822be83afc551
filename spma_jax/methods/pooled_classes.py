"""What `gatf_plus` keeps: class means and one shared covariance, in the backbone's own features."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from spma_jax._maths.covariances import shrunk_covariance
from spma_jax._maths.rows import product
from spma_jax.config.incremental import PlusPreset
from spma_jax.methods.baselines.prototypes import covariance, linear_map
from spma_jax.methods.gaussian_classes import plain_features
from spma_jax.methods.new_classes import embed, network_only
from spma_jax.methods.strategy import Strategy
from spma_jax.models.embedding import Embedding
from spma_jax.training.procedure import Learner, Task

# "means" (classes, d), "counts" (classes,), and the (d, d) mean square about the class means.
Pooled = dict[str, Any]


@dataclass(frozen=True)
class PooledClasses(Strategy):
    unprojected: Embedding
    preset: PlusPreset

    @property
    def network(self) -> Embedding:
        return self.unprojected

    def conclude(self, trained: Learner, kept: Learner | None, task: Task) -> Learner:
        def rows(learner: Learner) -> np.ndarray:
            return np.concatenate(plain_features(self.network, learner, task), dtype=np.float64)

        new, blank = rows(trained), self.blank_memory()
        classes = moved(kept.memory, rows(kept), new, self.preset.map_ridge) if kept else blank
        labels = np.resize(np.asarray(task.train.labels)[task.rows], len(new))
        classes = with_rows(classes, new, labels)
        return network_only(trained, {n: classes[n].astype(a.dtype) for n, a in blank.items()})

    def blank_memory(self) -> Pooled:
        classes, dim = self.first.num_classes, self.network.feature_dim
        return {
            "means": np.zeros((classes, dim), np.float32),
            "counts": np.zeros(classes, np.int32),
            "covariance": np.zeros((dim, dim), np.float32),
        }

    def scores(self, kept: Learner, inputs: jax.Array) -> jax.Array:
        return -distances(embed(self.network, kept, inputs), kept.memory, self.preset.shrinkage)

    def mean_features(self, kept: Learner, task: Task) -> np.ndarray:
        return np.stack(plain_features(self.network, kept, task)).mean(0)


def moved(classes: Pooled, old: np.ndarray, new: np.ndarray, ridge: float) -> Pooled:
    """Carries the classes through the affine map that best takes the rows `old` to `new`."""
    old_mean, new_mean = old.mean(0), new.mean(0)
    old, new = old - old_mean, new - new_mean
    matrix = linear_map(old, new, ridge)
    means = (classes["means"] - old_mean) @ matrix + new_mean
    # A fit narrows every direction that it cannot predict. Its errors restore that spread.
    spread = matrix.T @ classes["covariance"] @ matrix + covariance(new - old @ matrix)
    return classes | {"means": means * (classes["counts"] > 0)[:, None], "covariance": spread}


def with_rows(classes: Pooled, rows: np.ndarray, labels: np.ndarray) -> Pooled:
    """The statistics of the classes' own rows and of these together."""
    before, sums = classes["counts"][:, None], classes["counts"][:, None] * classes["means"]
    counts = classes["counts"] + np.bincount(labels, minlength=len(before))
    np.add.at(sums, labels, rows)
    means = sums / np.maximum(counts, 1)[:, None]
    within, offsets = rows - means[labels], classes["means"] - means
    scatter = before.sum() * classes["covariance"] + (before * offsets).T @ offsets
    spread = (scatter + within.T @ within) / counts.sum()
    return {"means": means, "counts": counts, "covariance": spread}


def distances(features: jax.Array, classes: Pooled, shrinkage: float) -> jax.Array:
    """Squared Mahalanobis distances, shaped (n, classes). No spread counts as the identity."""
    factor = jnp.linalg.cholesky(shrunk_covariance(classes["covariance"], shrinkage))
    whitening = jax.scipy.linalg.solve_triangular(factor, jnp.eye(len(factor)), lower=True).T
    offsets = product(features, whitening)[:, None] - product(classes["means"], whitening)
    return jnp.where(classes["counts"] > 0, jnp.square(offsets).sum(2), jnp.inf)
