"""Ridge regression onto one-hot labels, from sums over all tasks."""

from typing import Any

import jax
import numpy as np

from spma_jax.config.fields import NonNegative
from spma_jax.incremental.methods.closed_form import ClosedFormSettings, linear_scores
from spma_jax.method import CurrentTask, Method, Query, Setup

_PENALTIES = 10.0 ** np.arange(-8, 9)
_FITTED_SHARE, _ENOUGH_ROWS = 0.8, 500


class Ridge(Method):
    class Settings(ClosedFormSettings):
        penalty: NonNegative = 0.0  # Added to the Gram matrix's diagonal; 0 chooses in each task.

    def init_memory(self, setup: Setup) -> dict[str, Any]:
        return blank_sums(setup.num_classes, setup.feature_dim)

    def end_task(self, task: CurrentTask) -> dict[str, Any]:
        return self.with_rows(task, task.features())

    def with_rows(self, task: CurrentTask, rows: np.ndarray) -> dict[str, Any]:
        """The memory, once it has taken in the task's `rows`."""
        memory, labels = task.memory, np.eye(len(task.new_classes))[task.labels]
        gram, sums = rows.T @ rows, memory["sums"] + labels.T @ rows
        gram += memory["gram"]
        # A smaller penalty would drown in the rounding of the stored sums.
        least = np.finfo(np.float32).eps * np.linalg.norm(gram) or 1.0
        penalty = self.settings.penalty or _chosen_penalty(task, rows, labels, least)
        stored = gram.astype(np.float32)
        gram[np.diag_indices_from(gram)] += max(penalty, least)
        weights = np.linalg.solve(gram, sums.T).T
        return memory | {"gram": stored, "sums": sums, "penalty": penalty, "weights": weights}

    def scores(self, query: Query) -> jax.Array:
        return linear_scores(query.features, query)


def blank_sums(num_classes: int, dim: int) -> dict[str, Any]:
    shapes = {"gram": (dim, dim), "sums": (num_classes, dim), "weights": (num_classes, dim)}
    return {name: np.zeros(shape, np.float32) for name, shape in (shapes | {"penalty": ()}).items()}


def _chosen_penalty(task: CurrentTask, rows: np.ndarray, labels: np.ndarray, least: float) -> float:
    # Any penalty fits a few rows, or those of one class, but a low one fails on the sums of all.
    if len(rows) < _ENOUGH_ROWS or task.new_classes.sum() == 1:
        least = max(least, float(task.memory["penalty"]), 0.1 * np.square(rows).sum(1).mean())
    if task.new_classes.sum() == 1:
        return least
    order = task.rng.permutation(len(rows))
    return best_penalty(rows[order], labels[order][:, task.new_classes], least)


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
