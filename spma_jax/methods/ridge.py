"""Ridge regression onto one-hot labels, from sums over all tasks.

As published, a class's scores grow with its size, so that a small one is never chosen, and each
task chooses the penalty anew. By default each class counts equally, and the sums give the penalty.
"""

from dataclasses import replace
from typing import Literal, NamedTuple

import chex
import jax
import numpy as np

from spma_jax import heads
from spma_jax._maths.linear_algebra import gram, host_type, namespace, product, solve_with_penalty
from spma_jax.heads._solvers import least_penalty
from spma_jax.method import CurrentTask, Drawn, Query, Role, Setup, setting
from spma_jax.methods._shared.closed_form import ClosedForm, mean_cosines, uncounted
from spma_jax.methods._shared.pooled import Pooled, drawn_scores
from spma_jax.settings.fields import Count, NonNegative

_PENALTIES = 10.0 ** np.arange(-8, 9)
_FITTED_SHARE, _ENOUGH_ROWS = 0.8, 500
_MOST_ROWS, _MOST_VALUES = 20_000, 2**26  # of the sample that chooses the penalty


class Regression(NamedTuple):
    weights: chex.Array  # (classes, d)
    penalty: chex.Array  # that the last task chose, if it held examples out
    means: chex.Array = None  # these three
    counts: chex.Array = None
    covariance: chex.Array = None
    gram: chex.Array = None  # or, exactly as published, these two
    sums: chex.Array = None
    projection: chex.Array = None  # of `Ranpac`

    @property
    def classes(self) -> Pooled:
        return Pooled(self.means, self.counts, self.covariance)


class Ridge(ClosedForm[Regression]):
    """Solves a ridge regression onto one-hot labels.

    Paper:
      McDonnell et al., 2023.

    Stores:
      Sums: d² + C(2d + 1).

    Departures:
      - Every class has the same weight, since a small one would never be chosen. The sums give the
        penalty, so that the order does not matter. `balanced=False` and `penalty_from=holdout` are
        as published, and the `*_pretrained` configs set them.
      - It solves in float64. From 3,000 columns on it uses float32 and any accelerator, with a
        penalty above the rounding of the sums.
      - Under `holdout`, a task of one class or of under 500 examples cannot lower the penalty, so
        that a small update cannot ruin the old classes.

    Example:
      model = spma_jax.fit(Ridge(), x, y).update(x_new, y_new)
    """

    class Settings(ClosedForm.Settings):
        penalty: NonNegative = 0.0  # Added to the Gram matrix's diagonal; 0 chooses.
        balanced: bool = True  # Gives every class the same weight, whatever its size.
        # `holdout` tries penalties in each task, as published, and so cannot merge or forget.
        penalty_from: Literal["sums", "holdout"] = "sums"

    settings: Settings

    @property
    def keeps_sums(self) -> bool:
        return self.settings.penalty_from == "sums" or bool(self.settings.penalty)

    def init_memory(self, setup: Setup) -> Regression:
        means, counts, square = Pooled.blank(setup)
        if self.settings.balanced or self.settings.penalty_from == "sums":
            return Regression(means, np.zeros(()), means, counts, square)
        return Regression(means, np.zeros(()), gram=square, sums=means)

    def summed_rows(self, memory: Regression, features: chex.Array) -> chex.Array:
        if memory.projection is None:
            return features
        return namespace(features).maximum(product(features, memory.projection), 0)

    def stored_sums(self, memory: Regression) -> heads.Sums:
        if memory.gram is None:
            return memory.classes.sums
        return uncounted(memory.sums, np.asarray(memory.gram, host_type(len(memory.gram))))

    def with_sums(self, memory: Regression, sums: heads.Sums) -> Regression:
        if memory.gram is None:
            return memory._replace(**memory.classes.replaced_by(sums)._asdict())
        square = memory.gram if sums.scatter is None else sums.shared_scatter()
        return memory._replace(gram=square, sums=sums.counts[:, None] * sums.means)

    def solved(self, memory: Regression, sums: heads.Sums) -> Regression:
        penalty = self.settings.penalty or (0 if self.keeps_sums else memory.penalty)
        head = heads.solve_ridge(sums, penalty=penalty, balanced=self.settings.balanced)
        return memory._replace(weights=head.weights)

    def end_task(self, task: CurrentTask[Regression]) -> Regression:
        if not self.keeps_sums:
            memory = task.memory._replace(penalty=self._held_out_penalty(task))
            task = replace(task, memory=memory)
        return super().end_task(task)

    def scores(self, query: Query[Regression]) -> jax.Array:
        rows = self.summed_rows(query.memory, query.features)
        return heads.scores(heads.Linear(query.memory.weights, 0.0, True), rows)

    def familiarity(self, query: Query[Regression]) -> jax.Array:
        if (memory := query.memory).means is None:
            return self.scores(query)
        rows = self.summed_rows(memory, query.features)
        return mean_cosines(rows, memory.means, memory.counts, fair=True)

    def drawn_scores(self, memory: Regression) -> Drawn | None:
        return None if memory.means is None else drawn_scores(memory.classes, memory.weights)

    def after_removal(self, memory: Regression) -> Regression:
        # A Gram matrix cannot give a class up.
        return super().after_removal(memory) if memory.gram is None else memory

    def _held_out_penalty(self, task: CurrentTask[Regression]) -> float:
        """Returns the penalty that suits a sample of the task."""
        memory, (classes, dim) = task.memory, task.memory.weights.shape
        size = min(_MOST_ROWS, _MOST_VALUES // max(dim, classes))
        drawn = task.rng.permutation(len(task.labels))[:size]
        features, labels = task.features(rows=drawn), task.labels[drawn]
        rows, least = self.summed_rows(memory, features.astype(host_type(dim))), 0.0
        # Any penalty fits a few rows, or those of one class, but a low one fails on all the sums.
        if len(rows) < _ENOUGH_ROWS or task.new_classes.sum() == 1:
            least = max(float(memory.penalty), 0.1 * np.square(rows).sum(1).mean())
        if task.new_classes.sum() == 1:
            return least
        return best_penalty(rows, (labels[:, None] == np.unique(labels)).astype(float), least)


class Ranpac(Ridge):
    """`Ridge` on a wide random layer.

    Paper:
      McDonnell et al., 2023.

    Stores:
      Sums of a layer of width W: W² + W(d + 2C), which is over 400 MB.

    Departures:
      - As for `ridge`.

    Example:
      model = spma_jax.fit(Ranpac(width=1000), x, y).update(x_new, y_new)
    """

    class Settings(Ridge.Settings):
        # The width of the random layer. The model stores its square, in float32.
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


def best_penalty(rows: np.ndarray, targets: np.ndarray, least: float) -> float:
    """Returns the power of ten whose fit to four fifths has the least error on the rest."""
    count = int(_FITTED_SHARE * len(rows))
    fitted, held_out = rows[:count], rows[count:]
    # The smaller Gram matrix serves every penalty.
    if count < rows.shape[1]:
        matrix, left, sides = gram(fitted.T), product(held_out, fitted.T), targets[:count]
    else:
        matrix, left, sides = gram(fitted), held_out, fitted.T @ targets[:count]

    def error(penalty: float) -> float:
        guesses = left @ solve_with_penalty(matrix, penalty, sides).values
        return np.square(guesses - targets[count:]).mean()

    return min(np.unique(np.maximum(_PENALTIES, max(least, least_penalty(matrix)))), key=error)
