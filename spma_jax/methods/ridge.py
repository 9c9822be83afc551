"""Ridge regression onto one-hot labels, from sums over all tasks.

As published, a class's scores grow with its size, so that a small one is never chosen. By default
the sums are kept as class means and the spread about them, and each class counts equally.
"""

from dataclasses import replace
from typing import NamedTuple

import chex
import jax
import numpy as np

from spma_jax._maths.rows import product
from spma_jax.method import CurrentTask, Drawn, Query, Role, Setup, setting
from spma_jax.methods._shared.closed_form import ClosedForm, mean_cosines
from spma_jax.methods._shared.pooled import Pooled, drawn_scores, with_rows
from spma_jax.settings.fields import Count, NonNegative

_PENALTIES = 10.0 ** np.arange(-8, 9)
_FITTED_SHARE, _ENOUGH_ROWS = 0.8, 500
_MOST_ROWS, _MOST_VALUES = 20_000, 2**26  # of the sample that chooses the penalty


class Regression(NamedTuple):
    weights: chex.Array  # (classes, d)
    penalty: chex.Array
    means: chex.Array = None  # these three if `balanced`
    counts: chex.Array = None
    covariance: chex.Array = None
    gram: chex.Array = None  # and otherwise these two
    sums: chex.Array = None
    projection: chex.Array = None  # of `Ranpac`

    @property
    def classes(self) -> Pooled:
        return Pooled(self.means, self.counts, self.covariance).in_float64()


class Ridge(ClosedForm[Regression]):
    """Solves a ridge regression onto one-hot labels, as RanPAC does (McDonnell et al., 2023).

    Example:
      model = spma_jax.fit(Ridge(), x, y).update(x_new, y_new)
    """

    class Settings(ClosedForm.Settings):
        penalty: NonNegative = 0.0  # Added to the Gram matrix's diagonal; 0 chooses in each task.
        balanced: bool = True  # Gives every class the same weight, whatever its size.

    settings: Settings

    def init_memory(self, setup: Setup) -> Regression:
        classes, dim = setup.num_classes, setup.feature_dim
        each, square = (np.zeros((rows, dim), np.float32) for rows in (classes, dim))
        if self.settings.balanced:
            return Regression(each, np.zeros(()), each, np.zeros(classes, int), square)
        return Regression(each, np.zeros(()), gram=square, sums=each)

    def end_task(self, task: CurrentTask[Regression]) -> Regression:
        memory, (classes, dim) = task.memory, task.memory.weights.shape
        size = min(_MOST_ROWS, _MOST_VALUES // max(dim, classes))
        drawn, sample, start = task.rng.permutation(len(task.labels))[:size], [], 0
        for features, labels in task.chunks(dim):
            rows = (
                features
                if memory.projection is None
                else np.maximum(features @ memory.projection, 0)
            )
            memory = self._with_rows(memory, rows, labels)
            sample.append(rows[np.isin(start + np.arange(len(rows)), drawn)])
            start += len(rows)
        rows = np.concatenate(sample)[np.argsort(np.argsort(drawn))]
        gram, sums = self._normal_equations(memory)
        # A smaller penalty would drown in the rounding of the stored sums.
        least = np.finfo(np.float32).eps * np.linalg.norm(gram) or 1.0
        penalty = self.settings.penalty or _chosen_penalty(task, rows, task.labels[drawn], least)
        return memory._replace(penalty=penalty, weights=_solved(gram, sums, max(penalty, least)))

    def scores(self, query: Query[Regression]) -> jax.Array:
        return product(_regressors(query), query.memory.weights.T)

    def familiarity(self, query: Query[Regression]) -> jax.Array:
        if not self.settings.balanced:
            return self.scores(query)
        return mean_cosines(_regressors(query), query.memory.means, query.memory.counts, fair=True)

    def drawn_scores(self, memory: Regression) -> Drawn | None:
        return drawn_scores(memory.classes, memory.weights) if self.settings.balanced else None

    def after_removal(self, memory: Regression) -> Regression:
        if not self.settings.balanced:  # Its Gram matrix cannot give a class up.
            return memory
        return memory._replace(weights=_solved(*self._normal_equations(memory), memory.penalty))

    def _with_rows(self, memory: Regression, rows: np.ndarray, labels: np.ndarray) -> Regression:
        if self.settings.balanced:
            classes = Pooled(np.float64(memory.means), memory.counts, memory.covariance)
            return memory._replace(**with_rows(classes, rows, labels)._asdict())
        gram, sums = rows.T @ rows, memory.sums.astype(np.float64)
        gram += memory.gram
        np.add.at(sums, labels, rows)
        return memory._replace(gram=gram, sums=sums)

    def _normal_equations(self, memory: Regression) -> tuple[np.ndarray, np.ndarray]:
        """Returns a fresh Gram matrix, and the (classes, d) right-hand sides."""
        if not self.settings.balanced:
            return np.array(memory.gram, np.float64), memory.sums
        means, counts, covariance = memory.classes
        sums = means * counts[counts > 0].mean()
        gram = sums.T @ means
        gram += counts.sum() * covariance
        # The fit takes a small class's noise for its own, and so scores its other examples low.
        return gram, sums * (1 + 1 / np.maximum(counts, 1))[:, None]


class Ranpac(Ridge):
    """`Ridge` on a wide random layer: RanPAC (McDonnell et al., 2023).

    Example:
      model = spma_jax.fit(Ranpac(width=1000), x, y).update(x_new, y_new)
    """

    class Settings(Ridge.Settings):
        # Of the random layer. The model stores its square, in float32.
        width: Count = setting(10_000, Role.FIXED)

    settings: Settings

    def init_memory(self, setup: Setup) -> Regression:
        sums = super().init_memory(replace(setup, feature_dim=self.settings.width))
        return sums._replace(
            projection=np.zeros((setup.feature_dim, self.settings.width), np.float32)
        )

    def end_task(self, task: CurrentTask[Regression]) -> Regression:
        if not task.old_classes.any():
            task.memory.projection[:] = task.rng.standard_normal(task.memory.projection.shape)
        return super().end_task(task)


def _regressors(query: Query[Regression]) -> jax.Array:
    projection = query.memory.projection
    return (
        query.features if projection is None else jax.nn.relu(product(query.features, projection))
    )


def _solved(gram: np.ndarray, sums: np.ndarray, penalty: float) -> np.ndarray:
    gram[np.diag_indices_from(gram)] += penalty
    return np.linalg.solve(gram, sums.T).T


def _chosen_penalty(task: CurrentTask, rows: np.ndarray, labels: np.ndarray, least: float) -> float:
    """Returns the penalty that suits `rows`, a sample of the task in a random order."""
    # Any penalty fits a few rows, or those of one class, but a low one fails on the sums of all.
    if len(rows) < _ENOUGH_ROWS or task.new_classes.sum() == 1:
        least = max(least, float(task.memory.penalty), 0.1 * np.square(rows).sum(1).mean())
    if task.new_classes.sum() == 1:
        return least
    return best_penalty(rows, (labels[:, None] == np.unique(labels)).astype(float), least)


def best_penalty(rows: np.ndarray, targets: np.ndarray, least: float) -> float:
    """Returns the power of ten whose fit to four fifths has the least error on the rest."""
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
