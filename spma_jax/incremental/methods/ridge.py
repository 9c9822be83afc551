"""Ridge regression onto one-hot labels, from sums over all tasks.

As published, a class's scores grow with its size, so that a small one is never chosen. By default
the sums are kept as class means and the spread about them, and each class counts equally.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from spma_jax.incremental.methods.closed_form import ClosedFormSettings, linear_scores, mean_cosines
from spma_jax.incremental.methods.pooled import Pooled, drawn_scores, with_rows
from spma_jax.method import Arrays, CurrentTask, Method, Query, Setup
from spma_jax.settings.fields import NonNegative

_PENALTIES = 10.0 ** np.arange(-8, 9)
_FITTED_SHARE, _ENOUGH_ROWS = 0.8, 500
_MOST_ROWS, _MOST_VALUES = 20_000, 2**26  # of the sample that chooses the penalty


class Ridge(Method):
    class Settings(ClosedFormSettings):
        penalty: NonNegative = 0.0  # Added to the Gram matrix's diagonal; 0 chooses in each task.
        balanced: bool = True  # Gives every class the same weight, whatever its size.

    def init_memory(self, setup: Setup) -> Arrays:
        classes, dim = setup.num_classes, setup.feature_dim
        each, square = (np.zeros((rows, dim), np.float32) for rows in (classes, dim))
        sums = {"gram": square, "sums": each}
        if self.settings.balanced:
            sums = Pooled(each, np.zeros(classes, int), square)._asdict()
        return sums | {"weights": np.zeros_like(each), "penalty": np.zeros((), np.float32)}

    def expanded(self, features: Any, memory: Arrays) -> Any:
        """The rows that the regression sees, for NumPy's or JAX's features."""
        return features

    def end_task(self, task: CurrentTask) -> Arrays:
        memory, (classes, dim) = task.memory, task.memory["weights"].shape
        size = min(_MOST_ROWS, _MOST_VALUES // max(dim, classes))
        drawn, sample, start = task.rng.permutation(len(task.labels))[:size], [], 0
        for features, labels in task._chunks(dim):
            rows = self.expanded(features, memory)
            memory = memory | self._with_rows(memory, rows, labels)
            sample.append(rows[np.isin(np.arange(start, start := start + len(rows)), drawn)])
        rows = np.concatenate(sample)[np.argsort(np.argsort(drawn))]
        gram, sums = self._normal_equations(memory)
        # A smaller penalty would drown in the rounding of the stored sums.
        least = np.finfo(np.float32).eps * np.linalg.norm(gram) or 1.0
        penalty = self.settings.penalty or _chosen_penalty(task, rows, task.labels[drawn], least)
        return memory | {"penalty": penalty, "weights": _solved(gram, sums, max(penalty, least))}

    def scores(self, query: Query) -> jax.Array:
        return linear_scores(self.expanded(query.features, query.memory), query)

    def _with_rows(self, memory: Arrays, rows: np.ndarray, labels: np.ndarray) -> Arrays:
        if self.settings.balanced:
            classes = Pooled(np.float64(memory["means"]), memory["counts"], memory["covariance"])
            return with_rows(classes, rows, labels)._asdict()
        gram, sums = rows.T @ rows, memory["sums"].astype(np.float64)
        gram += memory["gram"]
        np.add.at(sums, labels, rows)
        return {"gram": gram, "sums": sums}

    def _normal_equations(self, memory: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """Returns a fresh Gram matrix, and the (classes, d) right-hand sides."""
        if not self.settings.balanced:
            return np.array(memory["gram"], np.float64), memory["sums"]
        means, counts, covariance = Pooled.of(memory)
        sums = means * counts[counts > 0].mean()
        gram = sums.T @ means
        gram += counts.sum() * covariance
        # The fit takes a small class's noise for its own, and so scores its other examples low.
        return gram, sums * (1 + 1 / np.maximum(counts, 1))[:, None]

    def _familiarity(self, query: Query) -> jax.Array:
        memory = query.memory
        if not self.settings.balanced:
            return jnp.where(memory["sums"].any(1), self.scores(query), -np.inf)
        rows = self.expanded(query.features, memory)
        return mean_cosines(rows, memory["means"], memory["counts"], fair=True)

    def _drawn_scores(self, memory: Arrays) -> tuple[np.ndarray, np.ndarray] | None:
        return drawn_scores(memory) if self.settings.balanced else None

    def _after_removal(self, memory: Arrays) -> Arrays:
        if not self.settings.balanced:  # Its Gram matrix cannot give a class up.
            return memory
        return memory | {"weights": _solved(*self._normal_equations(memory), memory["penalty"])}


def _solved(gram: np.ndarray, sums: np.ndarray, penalty: float) -> np.ndarray:
    gram[np.diag_indices_from(gram)] += penalty
    return np.linalg.solve(gram, sums.T).T


def _chosen_penalty(task: CurrentTask, rows: np.ndarray, labels: np.ndarray, least: float) -> float:
    """`rows` and their `labels` are a sample of the task, in a random order."""
    # Any penalty fits a few rows, or those of one class, but a low one fails on the sums of all.
    if len(rows) < _ENOUGH_ROWS or task.new_classes.sum() == 1:
        least = max(least, float(task.memory["penalty"]), 0.1 * np.square(rows).sum(1).mean())
    if task.new_classes.sum() == 1:
        return least
    return best_penalty(rows, (labels[:, None] == np.unique(labels)).astype(float), least)


def best_penalty(rows: np.ndarray, targets: np.ndarray, least: float) -> float:
    """The power of ten whose fit to the first four fifths has the least error on the rest."""
    count = int(_FITTED_SHARE * len(rows))
    fitted, held_out = rows[:count], rows[count:]
    # One eigendecomposition, of the smaller Gram matrix, serves every penalty.
    if count < rows.shape[1]:
        values, vectors = np.linalg.eigh(fitted @ fitted.T)
        left, right = held_out @ fitted.T @ vectors, vectors.T @ targets[:count]
    else:
        values, vectors = np.linalg.eigh(fitted.T @ fitted)
        left, right = held_out @ vectors, vectors.T @ (fitted.T @ targets[:count])

    def error(penalty: float) -> float:
        return np.square(left @ (right / (values + penalty)[:, None]) - targets[count:]).mean()

    return min(np.maximum(_PENALTIES, least), key=error)
