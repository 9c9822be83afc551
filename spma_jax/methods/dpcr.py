"""Dual projection and classifier reconstruction (He et al., 2025)."""

from typing import NamedTuple

import chex
import jax
import numpy as np

from spma_jax._maths.linear_algebra import unit_rows
from spma_jax._maths.rows import product
from spma_jax.method import CurrentTask, Query, Setup
from spma_jax.methods._shared.prototypes import blank_matrices, blank_means, linear_map
from spma_jax.methods.ldc import Ldc
from spma_jax.methods.lwf import Lwf
from spma_jax.settings.fields import Fraction, Positive


class ClassSums(NamedTuple):
    means: chex.Array
    grams: chex.Array  # each class's X.T @ X
    counts: chex.Array
    weights: chex.Array


class Dpcr(Lwf):
    """Projects each old class's sums into the new features, and solves a ridge classifier anew.

    Paper:
      He et al., 2025; RHe502/ICML25-DPCR.

    Stores:
      Each class's moments: C(d² + 2d + 1).

    Departures:
      - It keeps every direction unless `rank_tolerance` is set, so that rounding does not decide.
        The source keeps those with a singular value above 0.
      - Each class has its own count.
      - The cosine head and the values of `ridge` are second-hand.

    Example:
      model = spma_jax.fit(Dpcr(), x, y).update(x_new, y_new)
    """

    class Settings(Ldc.Settings):
        ridge: Positive = 200.0  # The classifier's penalty.
        # A class drops directions below this fraction of its widest.
        rank_tolerance: Fraction = 0.0

    settings: Settings

    def init_memory(self, setup: Setup) -> ClassSums:
        counts = np.zeros(setup.num_classes, int)
        return ClassSums(blank_means(setup), blank_matrices(setup), counts, blank_means(setup))

    def end_task(self, task: CurrentTask[ClassSums]) -> ClassSums:
        means, grams, counts, _ = task.memory
        augmented, plain = task.features(augmented=True), task.features()
        if task.old_classes.any():
            before = task.features(old=True, augmented=True)
            shift = linear_map(before, augmented, self.settings.map_ridge)
            for label in np.flatnonzero(task.old_classes):
                projection = shift @ _row_space(grams[label], self.settings.rank_tolerance)
                means[label] = means[label] @ projection
                grams[label] = projection.T @ grams[label] @ projection

        # Ridge regression on one-hot labels needs only these sums of the old classes' rows.
        counts += np.bincount(task.labels, minlength=len(counts))
        sums = counts[:, None] * (means + task.class_means(augmented))
        gram = grams.sum(0, np.float64) + augmented.T @ augmented
        weights = np.linalg.solve(gram + self.settings.ridge * np.eye(len(gram)), sums.T).T

        for label in np.flatnonzero(task.new_classes):
            rows = plain[task.labels == label]
            means[label], grams[label] = rows.mean(0), rows.T @ rows
        return ClassSums(means, grams, counts, unit_rows(weights))

    def scores(self, query: Query[ClassSums]) -> jax.Array:
        return product(query.features, query.memory.weights.T)


def _row_space(gram: np.ndarray, tolerance: float) -> np.ndarray:
    """Returns the projector onto the directions that a class spans. At 0 it keeps all."""
    values, vectors = np.linalg.eigh(gram.astype(np.float64))
    basis = vectors[:, abs(values) >= tolerance * values.max()]
    return basis @ basis.T
