"""Class means with one covariance about them, as a model stores them, and how they are moved."""

from typing import NamedTuple

import chex
import numpy as np

from spma_jax import heads
from spma_jax._maths.linear_algebra import host_type
from spma_jax.method import Drawn, Setup
from spma_jax.methods._shared.prototypes import blank_means, covariance, linear_map

_MOST_DRAWS, _FEWEST_DRAWS, _MOST_SCORES = 2000, 100, 2**23


class Pooled(NamedTuple):
    means: chex.Array  # (classes, d)
    counts: chex.Array  # (classes,)
    covariance: chex.Array  # (d, d): the mean square about the class means

    @classmethod
    def blank(cls, setup: Setup) -> "Pooled":
        spread = np.zeros((setup.feature_dim,) * 2, np.float32)
        return cls(blank_means(setup), np.zeros(setup.num_classes), spread)

    @property
    def sums(self) -> heads.Sums:
        dim = len(self.covariance)
        total = host_type(dim)(np.sum(self.counts, dtype=float))
        scatter = total * self.covariance if total else np.zeros((dim, dim), host_type(dim))
        return heads.Sums(np.float64(self.counts), np.zeros(dim), np.float64(self.means), scatter)

    def replaced_by(self, sums: heads.Sums) -> "Pooled":
        """Returns those sums in this form. If they have no scatter, the covariance stays."""
        if sums.scatter is None:
            return Pooled(sums.means, sums.counts, self.covariance)
        return Pooled(sums.means, sums.counts, sums.shared_scatter() / float(sums.counts.sum()))


def moved(classes: Pooled, old: np.ndarray, new: np.ndarray, ridge: float) -> Pooled:
    """Carries the classes through the affine map that best takes the rows `old` to `new`."""
    old_mean, new_mean = old.mean(0), new.mean(0)
    old, new = old - old_mean, new - new_mean
    matrix = linear_map(old, new, ridge)
    means = (classes.means - old_mean) @ matrix + new_mean
    # A fit narrows every direction that it cannot predict. Its errors restore that spread.
    spread = matrix.T @ classes.covariance @ matrix + covariance(new - old @ matrix)
    return Pooled(means * (classes.counts > 0)[:, None], classes.counts, spread)


def with_rows(classes: Pooled, rows: np.ndarray, labels: np.ndarray) -> Pooled:
    """Returns the statistics of the classes' own rows and of these together."""
    return classes.replaced_by(heads.add(classes.sums, rows, labels))


def drawn_scores(classes: Pooled, weights: np.ndarray, biases: np.ndarray | None = None) -> Drawn:
    """Returns a linear head's scores of draws from the classes' Gaussians, and their labels."""
    means, counts, spread = classes
    known, rng = np.flatnonzero(counts), np.random.RandomState(0)
    draws = np.clip(_MOST_SCORES // len(counts), _FEWEST_DRAWS, _MOST_DRAWS)
    weights, labels = (
        np.asarray(weights[known], host_type(len(spread))),
        rng.randint(len(known), size=draws),
    )
    # The scores themselves are drawn if they are fewer than the features.
    is_few = len(known) < len(spread)
    variances, axes = np.linalg.eigh(np.float64(weights @ spread @ weights.T if is_few else spread))
    # A symmetric root, so that a small change of the model is a small change of the draws.
    root = (axes * np.sqrt(np.maximum(variances, 0))) @ axes.T
    noise = rng.standard_normal((draws, len(root))) @ root
    present, places = np.unique(labels, return_inverse=True)
    centres = (np.float64(means[known[present]]) @ weights.T)[places]
    scores = centres + (noise if is_few else noise @ weights.T)
    return scores + (0 if biases is None else biases[known]), labels
