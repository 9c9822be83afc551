"""What a task did to the images of the task before it: to their neighbours, and their margins."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

from spma_jax.data.arrays import sample_per_class
from spma_jax.incremental.strategy import Strategy
from spma_jax.incremental.task_training import embed, network_only
from spma_jax.training.inference import map_rows
from spma_jax.training.procedure import Learner, Task
from spma_jax.training.programs import jitted

_NEIGHBORS, _PER_CLASS, _MOST_CLASSES = 10, 40, 25
_DRAWN_CLASSES, _BLOCK = 10, 128


def diagnose(
    strategy: Strategy, task: Task, before: Learner, model: Learner, is_drawn: bool
) -> dict[str, Any]:
    """`task` is the one that `before` learned last."""
    chosen = sample_per_class(task.labels, _PER_CLASS)
    chosen = chosen[np.isin(task.labels[chosen], np.unique(task.labels)[:_MOST_CLASSES])]
    data, labels = task.train.unaugmented(), task.labels[chosen]
    old, new = (
        map_rows(embed, strategy.network, network_only(each), data, task.rows[chosen])
        for each in (before, model)
    )
    found: dict[str, Any] = {"neighbors_kept": neighbors_kept(old, new)}
    if (means := strategy.class_means(model)) is None:
        return found
    if is_drawn:
        found["transport_view"] = _view(new, labels, strategy.class_means(before), means)
    if distances := getattr(type(strategy), "distances", None):
        program = jitted(distances, strategy)

        def lengths(rows: np.ndarray, centres: np.ndarray) -> np.ndarray:
            # In blocks of one shape, so that tasks of any size share the program.
            blocks = np.resize(rows, (-(-len(rows) // _BLOCK), _BLOCK, rows.shape[1]))
            classes = model.memory._replace(means=centres)
            return np.sqrt(np.concatenate([program(classes, b) for b in blocks])[: len(rows)])

        shares = margin_bound(lengths, np.asarray(means), new, labels)
        found |= {name: float(rows.mean()) for name, rows in shares.items()}
    return found


def neighbors_kept(old: np.ndarray, new: np.ndarray) -> float:
    """The mean share of a row's nearest neighbours that are the same in both."""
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
    """Which rows are right by their classes' true means, by the stored ones, and for certain.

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


def _view(features: np.ndarray, labels: np.ndarray, before: Any, after: Any) -> dict[str, Any]:
    """Some classes' features and stored means, on the two axes that best show the means."""
    classes = np.unique(labels)[:_DRAWN_CLASSES]
    features, labels = features[is_drawn := np.isin(labels, classes)], labels[is_drawn]
    means = {"before": np.asarray(before)[classes], "after": np.asarray(after)[classes]}
    marks = np.concatenate([*means.values(), [features[labels == k].mean(0) for k in classes]])
    axes = np.linalg.svd(marks - marks.mean(0), full_matrices=False)[2][:2]
    points = means | {"features": features}
    shown = {name: (rows @ axes.T).astype(float).round(3).tolist() for name, rows in points.items()}
    return shown | {"labels": np.searchsorted(classes, labels).tolist()}
