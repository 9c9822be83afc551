"""What a task did to the images of the task before it: to their neighbours, and their margins."""

from collections.abc import Callable

import chex
import jax
import numpy as np
import scipy

from spma_jax.data.arrays import sample_per_class
from spma_jax.experiment.incremental.diagnostics import stored_means
from spma_jax.method import jitted
from spma_jax.method.calls import Traced
from spma_jax.model.learning.learner import Learner
from spma_jax.model.learning.state import State
from spma_jax.storage.records import Json
from spma_jax.training.inference import features_of
from spma_jax.training.task import Task

_NEIGHBORS, _PER_CLASS, _MOST_CLASSES = 10, 40, 25
_DRAWN_CLASSES, _BLOCK = 10, 128


def diagnose(learner: Learner, task: Task, before: State, state: State, is_drawn: bool) -> Json:
    """Returns what the step from `before` to `state` did to `task`, which `before` learned last."""
    chosen = sample_per_class(task.labels, _PER_CLASS)
    chosen = chosen[np.isin(task.labels[chosen], np.unique(task.labels)[:_MOST_CLASSES])]
    data, labels = task.train.unaugmented(), task.labels[chosen]
    old, new = (features_of(each.network, data, task.rows[chosen]) for each in (before, state))
    found: Json = {"neighbors_kept": neighbors_kept(old, new)}
    if (means := stored_means(state)) is None:
        return found
    if is_drawn:
        found["transport_view"] = _view(new, labels, stored_means(before), means)
    if hasattr(learner.method, "distances"):  # GATF's family has Mahalanobis distances.
        program = jitted(_distances, learner.traced)

        def lengths(rows: np.ndarray, centres: np.ndarray) -> np.ndarray:
            # In blocks of one shape, so that tasks of any size share the program.
            blocks = np.resize(rows, (-(-len(rows) // _BLOCK), _BLOCK, rows.shape[1]))
            classes = state.memory._replace(means=centres)
            return np.sqrt(np.concatenate([program(classes, b) for b in blocks])[: len(rows)])

        shares = margin_bound(lengths, np.asarray(means), new, labels)
        found |= {name: float(rows.mean()) for name, rows in shares.items()}
    return found


def _distances(traced: Traced, memory: object, features: jax.Array) -> jax.Array:
    return traced.method.distances(memory, features)  # type: ignore[attr-defined]


def neighbors_kept(old: np.ndarray, new: np.ndarray) -> float:
    """Returns the mean share of a row's nearest neighbours that are the same in both."""
    if (count := min(_NEIGHBORS, len(old) - 1)) < 1:
        return 1.0

    def is_near(rows: np.ndarray) -> np.ndarray:
        distances = scipy.spatial.distance.cdist(rows, rows)
        np.fill_diagonal(distances, np.inf)
        return distances.argsort(1, kind="stable").argsort(1) < count

    return float(np.mean(np.sum(is_near(old) & is_near(new), 1)) / count)


def margin_bound(
    lengths: Callable[[np.ndarray, np.ndarray], np.ndarray],
    stored: np.ndarray,
    features: np.ndarray,
    labels: np.ndarray,
) -> dict[str, np.ndarray]:
    """Returns which rows are right by the true class means, by the stored ones, and for certain.

    `lengths(rows, means)` are Mahalanobis distances. By the triangle inequality, a mean that is
    off by e changes none of its distances by more than e.
    """
    true, errors, present = np.array(stored), np.zeros(len(stored)), np.unique(labels)
    true[present] = [features[labels == label].mean(0) for label in present]
    errors[present] = np.diagonal(lengths(true[present], stored)[:, present])
    is_own = labels[:, None] == np.arange(len(stored))

    def is_right(distances: np.ndarray) -> np.ndarray:
        return distances[is_own] < np.where(is_own, np.inf, distances).min(1)

    ideal = lengths(features, true)
    return {
        "right_by_true_means": is_right(ideal),
        "right_by_stored_means": is_right(lengths(features, stored)),
        "right_by_the_bound": is_right(ideal + np.where(is_own, errors, -errors)),
    }


def _view(features: np.ndarray, labels: np.ndarray, before: chex.Array, after: chex.Array) -> Json:
    """Returns some classes' features and stored means, on the two axes that best show the means."""
    classes = np.unique(labels)[:_DRAWN_CLASSES]
    features, labels = features[is_drawn := np.isin(labels, classes)], labels[is_drawn]
    means = {"before": np.asarray(before)[classes], "after": np.asarray(after)[classes]}
    marks = np.concatenate([*means.values(), [features[labels == k].mean(0) for k in classes]])
    axes = np.linalg.svd(marks - marks.mean(0), full_matrices=False)[2][:2]
    points = means | {"features": features}
    shown = {name: (rows @ axes.T).astype(float).round(3).tolist() for name, rows in points.items()}
    return shown | {"labels": np.searchsorted(classes, labels).tolist()}
