"""Ridge regression onto one-hot labels, from sums over all tasks.

As published, a class's scores grow with its size, so that a small one is never chosen. By default
the sums are kept as class means and the spread about them, and each class counts equally.
"""

from dataclasses import replace
from typing import NamedTuple

import chex
import jax
import numpy as np
import scipy

from spma_jax._maths.rows import product
from spma_jax.method import CurrentTask, Drawn, Query, Role, Setup, setting
from spma_jax.methods._shared import wide
from spma_jax.methods._shared.closed_form import ClosedForm, mean_cosines
from spma_jax.methods._shared.pooled import Pooled, class_sums, deviations, drawn_scores, with_rows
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
        return Pooled(np.float64(self.means), self.counts, self.covariance)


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
        drawn = task.rng.permutation(len(task.labels))[:size]
        if not task.old_classes.any() and len(task.labels) <= min(size, dim // 4 - classes):
            return self._from_few_rows(task, drawn)
        sample, start = [], 0
        for features, labels in task.chunks(dim):
            rows = _through_layer(features, memory.projection)
            memory = self._with_rows(memory, rows, labels)
            sample.append(rows[np.isin(start + np.arange(len(rows)), drawn)])
            start += len(rows)
        rows = np.concatenate(sample)[np.argsort(np.argsort(drawn))]
        gram, sides = self._normal_equations(memory)
        memory = memory._replace(penalty=self._penalty(task, gram, rows, task.labels[drawn]))
        if not task.is_scored:
            return memory
        return memory._replace(weights=wide.solve_with_penalty(gram, memory.penalty, sides).T)

    def _from_few_rows(self, task: CurrentTask[Regression], order: np.ndarray) -> Regression:
        """Ends a first task by the dual form, whose Gram matrix has a row for each example."""
        memory, classes, labels = task.memory, len(task.new_classes), task.labels[order]
        rows = basis = _through_layer(task.features(rows=order), memory.projection)
        targets = labels[:, None] == np.arange(classes)
        if self.settings.balanced:
            means, counts, within = deviations(memory.classes, rows, labels)
            memory = memory._replace(means=means, counts=counts)
            of_classes, own = _class_rows(memory.classes)
            basis = np.concatenate([within, of_classes])
            targets = np.concatenate([np.zeros((len(within), classes)), np.diag(own)])
        if task.is_built_on:
            memory = self._with_rows(task.memory, rows, labels)
        basis = basis.astype(np.float64)
        penalty = self._penalty(task, gram := basis @ basis.T, rows, labels)
        weights = wide.solve_with_penalty(gram, penalty, targets).T @ basis
        return memory._replace(penalty=penalty, weights=weights)

    def _penalty(
        self, task: CurrentTask, gram: np.ndarray, rows: np.ndarray, labels: np.ndarray
    ) -> float:
        # A smaller penalty would drown in the rounding of the stored sums.
        norm = scipy.linalg.norm(gram.ravel(), check_finite=False)
        least = np.finfo(np.float32).eps * norm or 1.0
        return max(self.settings.penalty or _chosen_penalty(task, rows, labels, least), least)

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
        gram, sides = self._normal_equations(memory)
        return memory._replace(weights=wide.solve_with_penalty(gram, memory.penalty, sides).T)

    def _with_rows(self, memory: Regression, rows: np.ndarray, labels: np.ndarray) -> Regression:
        if self.settings.balanced:
            return memory._replace(**with_rows(memory.classes, rows, labels)._asdict())
        gram = wide.product(rows.T, rows)
        gram += memory.gram
        return memory._replace(
            gram=gram, sums=memory.sums + class_sums(rows, labels, len(memory.sums))
        )

    def _normal_equations(self, memory: Regression) -> tuple[np.ndarray, np.ndarray]:
        """Returns the Gram matrix, and the (d, classes) right-hand sides."""
        if not self.settings.balanced:
            return wide.in_working_type(memory.gram), memory.sums.T
        rows, targets = _class_rows(memory.classes)
        rows = wide.in_working_type(rows)
        gram = wide.product(rows.T, rows)
        gram += rows.dtype.type(memory.counts.sum()) * memory.covariance
        return gram, rows.T * targets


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


def _through_layer(features: np.ndarray, projection: np.ndarray | None) -> np.ndarray:
    """Returns `_regressors` on the host."""
    if projection is None:
        return wide.in_working_type(features)
    projection = wide.in_working_type(projection)
    return np.maximum(wide.product(features.astype(projection.dtype), projection), 0)


def _class_rows(classes: Pooled) -> tuple[np.ndarray, np.ndarray]:
    """Returns each mean as a row that weighs as much as an average class, and its own target."""
    weight = np.sqrt(classes.counts[classes.counts > 0].mean())
    # The fit takes a small class's noise for its own, and so scores its other examples low.
    return weight * classes.means, weight * (1 + 1 / np.maximum(classes.counts, 1))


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
    # The smaller Gram matrix serves every penalty.
    if count < rows.shape[1]:
        gram, left = wide.product(fitted, fitted.T), wide.product(held_out, fitted.T)
        sides = targets[:count]
    else:
        gram, left, sides = wide.product(fitted.T, fitted), held_out, fitted.T @ targets[:count]

    def error(penalty: float) -> float:
        guesses = left @ wide.solve_with_penalty(gram, penalty, sides)
        return np.square(guesses - targets[count:]).mean()

    return min(np.unique(np.maximum(_PENALTIES, least)), key=error)
