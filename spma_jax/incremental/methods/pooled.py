"""Class means with one covariance about them: how they take in rows, and how they are moved."""

from typing import Any, NamedTuple

import numpy as np

from spma_jax.incremental.methods.prototypes import covariance, linear_map


class Pooled(NamedTuple):
    means: Any  # (classes, d)
    counts: Any  # (classes,)
    covariance: Any  # (d, d): the mean square about the class means

    @classmethod
    def of(cls, memory: dict[str, Any]) -> "Pooled":
        """From a `Method`'s memory with these fields, in float64."""
        return cls(np.float64(memory["means"]), memory["counts"], np.float64(memory["covariance"]))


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
    """The statistics of the classes' own rows and of these together."""
    before, sums = classes.counts[:, None], classes.counts[:, None] * classes.means
    counts = classes.counts + np.bincount(labels, minlength=len(before))
    np.add.at(sums, labels, rows)
    means = sums / np.maximum(counts, 1)[:, None]
    within, offsets = rows - means[labels], classes.means - means
    scatter = before.sum() * classes.covariance + (before * offsets).T @ offsets
    spread = (scatter + within.T @ within) / counts.sum()
    return Pooled(means, counts, spread)
