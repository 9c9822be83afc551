"""Feature translation (Petit et al., 2023): a frozen backbone, and new classes posing as old."""

from typing import Any

import jax
import numpy as np
import scipy

from spma_jax._maths.rows import product, unit_rows
from spma_jax.incremental.methods.prototypes import blank_means, unit
from spma_jax.incremental.strategy import IncrementalMethodSettings
from spma_jax.method import CurrentTask, Method, Query, Setup
from spma_jax.settings.fields import Positive


class Fetril(Method):
    class Settings(IncrementalMethodSettings):
        svm_cost: Positive = 1.0  # scikit-learn's C.

        frozen_backbone = True

    def init_memory(self, setup: Setup) -> dict[str, Any]:
        biases = np.zeros(setup.num_classes)
        return {"means": blank_means(setup), "weights": blank_means(setup), "biases": biases}

    def end_task(self, task: CurrentTask) -> dict[str, Any]:
        from sklearn.svm import LinearSVC  # It is slow to load.

        features, weights, biases = task.features(), task.memory["weights"], task.memory["biases"]
        means = task.memory["means"] + task.class_means(features)
        rows, labels = with_translations(features, task.labels, means, task.old_classes)
        rows, seen = unit(rows), np.unique(labels)
        for label in seen if len(seen) > 1 else ():
            machine = LinearSVC(C=self.settings.svm_cost, dual=False).fit(rows, labels == label)
            weights[label], biases[label] = machine.coef_[0], machine.intercept_[0]
        return {"means": means, "weights": weights, "biases": biases}

    def scores(self, query: Query) -> jax.Array:
        weights, biases = query.memory["weights"], query.memory["biases"]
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
