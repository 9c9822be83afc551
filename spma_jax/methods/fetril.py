"""Feature translation, FeTrIL (Petit et al., 2023)."""

from typing import NamedTuple

import chex
import jax
import numpy as np
import scipy

from spma_jax._maths.linear_algebra import unit_rows
from spma_jax._maths.rows import product
from spma_jax.method import CurrentTask, MethodSettings, Query, Setup
from spma_jax.methods._shared.closed_form import FrozenAfterFirstTask
from spma_jax.methods._shared.prototypes import blank_means
from spma_jax.settings.fields import Positive


class Machines(NamedTuple):
    means: chex.Array
    weights: chex.Array
    biases: chex.Array


class Fetril(FrozenAfterFirstTask[Machines]):
    """Freezes the backbone, and trains linear SVMs on new classes that pose as the old ones.

    Paper:
      Petit et al., 2023; GregoirePetit/FeTrIL.

    Stores:
      Class means and SVMs: C(2d + 1).

    Departures:
      - The first task trains as for all methods. The source trains it at 224 px, in two stages.

    Example:
      model = spma_jax.fit(Fetril(), x, y).update(x_new, y_new)
    """

    class Settings(MethodSettings):
        svm_cost: Positive = 1.0  # scikit-learn's C.

    settings: Settings

    def init_memory(self, setup: Setup) -> Machines:
        return Machines(blank_means(setup), blank_means(setup), np.zeros(setup.num_classes))

    def end_task(self, task: CurrentTask[Machines]) -> Machines:
        from sklearn.svm import LinearSVC  # It is slow to load.

        features, (means, weights, biases) = task.features(), task.memory
        means = means + task.class_means(features)
        rows, labels = with_translations(features, task.labels, means, task.old_classes)
        rows, seen = unit_rows(rows), np.unique(labels)
        for label in seen if len(seen) > 1 else ():
            machine = LinearSVC(C=self.settings.svm_cost, dual=False).fit(rows, labels == label)
            weights[label], biases[label] = machine.coef_[0], machine.intercept_[0]
        return Machines(means, weights, biases)

    def scores(self, query: Query[Machines]) -> jax.Array:
        _, weights, biases = query.memory
        return product(unit_rows(query.features), weights.T) + biases


def with_translations(
    features: np.ndarray, labels: np.ndarray, means: np.ndarray, old_classes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Adds, for each old class, the rows of the nearest new class, moved onto the old mean."""
    new, rows, names = np.unique(labels), [features], [labels]
    for label in np.flatnonzero(old_classes):
        source = new[scipy.spatial.distance.cdist(means[[label]], means[new]).argmin()]
        rows.append(features[labels == source] - means[source] + means[label])
        names.append(np.full(len(rows[-1]), label))
    return np.concatenate(rows), np.concatenate(names)
