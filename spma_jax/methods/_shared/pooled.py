"""Class means with one covariance about them: how they take in rows, and how they are moved."""

from typing import NamedTuple

import chex
import numpy as np
import scipy

from spma_jax.method import CurrentTask, Drawn, Setup
from spma_jax.methods._shared import wide
from spma_jax.methods._shared.prototypes import blank_means, covariance, linear_map

_MOST_DRAWS, _FEWEST_DRAWS, _MOST_SCORES = 2000, 100, 2**23


class Pooled(NamedTuple):
    means: chex.Array  # (classes, d)
    counts: chex.Array  # (classes,)
    covariance: chex.Array  # (d, d): the mean square about the class means

    @classmethod
    def blank(cls, setup: Setup) -> "Pooled":
        spread = np.zeros((setup.feature_dim,) * 2, np.float32)
        return cls(blank_means(setup), np.zeros(setup.num_classes, int), spread)

    def in_float64(self) -> "Pooled":
        return Pooled(np.float64(self.means), self.counts, np.float64(self.covariance))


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
    means, counts, within = deviations(classes, rows, labels)
    within = wide.in_working_type(within / np.sqrt(counts.sum()))
    spread = wide.product(within.T, within)
    if earlier := classes.counts.sum():
        spread += spread.dtype.type(earlier / counts.sum()) * classes.covariance
    return Pooled(means, counts, spread)


def deviations(
    classes: Pooled, rows: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the means and counts with these rows, and rows whose squares add to the spread."""
    before = classes.counts[:, None]
    counts = classes.counts + np.bincount(labels, minlength=len(before))
    sums = before * classes.means + class_sums(rows, labels, len(before))
    means = sums / np.maximum(counts, 1)[:, None]
    # A mean that moves adds to its earlier rows' spread, as one more row would.
    moves = (np.sqrt(before) * (classes.means - means))[np.unique(labels)]
    return means, counts, np.concatenate([rows - means[labels], moves])


def class_sums(rows: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """Returns the sum of each class's rows, in float64."""
    places = labels, np.arange(len(rows))
    return scipy.sparse.csr_array((np.ones(len(rows)), places), (classes, len(rows))) @ rows


def with_task(classes: Pooled, task: CurrentTask) -> Pooled:
    """Returns `with_rows` of all the task's features, which it never holds at once."""
    for rows, labels in task.chunks(len(classes.covariance)):
        classes = with_rows(classes, rows, labels)
    return classes


def drawn_scores(classes: Pooled, weights: np.ndarray, biases: np.ndarray | None = None) -> Drawn:
    """Returns a linear head's scores of draws from the classes' Gaussians, and their labels."""
    means, counts, spread = classes
    known, rng = np.flatnonzero(counts), np.random.RandomState(0)
    draws = np.clip(_MOST_SCORES // len(counts), _FEWEST_DRAWS, _MOST_DRAWS)
    weights, labels = weights[known].astype(float), rng.randint(len(known), size=draws)
    # Only the directions that the head reads are drawn, since a wide layer has thousands more.
    basis = np.linalg.qr(weights.T).Q
    variances, axes = np.linalg.eigh(basis.T @ spread @ basis)
    # A symmetric root, so that a small change of the model is a small change of the draws.
    root = (axes * np.sqrt(np.maximum(variances, 0))) @ axes.T
    rows = means[known][labels] @ basis + rng.standard_normal((draws, len(root))) @ root
    return rows @ (weights @ basis).T + (0 if biases is None else biases[known]), labels
