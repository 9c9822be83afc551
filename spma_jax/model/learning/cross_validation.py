"""Scores and calibrates a closed-form head on its own examples, each by a fit that left it out."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from spma_jax.data.arrays import places_in_class
from spma_jax.method import Network
from spma_jax.model.learning.calibration import Calibration, joined
from spma_jax.model.learning.learner import Learner, Trained
from spma_jax.model.learning.scoring import Scorer
from spma_jax.model.learning.state import State
from spma_jax.training.loop import Snapshot
from spma_jax.training.task import Task

_FOLDS = 5


class Scored(NamedTuple):
    """The left-out examples of all tasks so far."""

    guesses: np.ndarray
    labels: np.ndarray
    calibration: Calibration | None


def folds_of(labels: np.ndarray, digests: np.ndarray, known: int = 0) -> np.ndarray:
    """Returns each example's fold, which equal ones share.

    A class's only example cannot be left out, and gets -1, unless it is of the first `known`.
    """
    _, firsts, groups = np.unique(digests, return_index=True, return_inverse=True)
    # Groups are numbered by their digests, and so lie in a random order.
    folds = (places_in_class(labels[firsts]) % _FOLDS)[groups]
    is_spread = np.bincount(labels, folds) > 0
    is_fixed = np.bincount(groups, ~is_spread[labels] & (labels >= known)) > 0
    return np.where(is_fixed[groups], -1, folds)


def cross_validated(
    learner: Learner,
    network: Network,
    before: State | None,
    tasks: Sequence[tuple[Task, np.ndarray]],
    scored_after: Collection[int],
) -> dict[int, Scored]:
    """Learns the tasks once for each fold, and scores that fold after some of them.

    Args:
      learner: the head's.
      network: which never changes.
      before: the model that the first task adds to, if any.
      tasks: each with the folds of its rows.
      scored_after: the indices of tasks.
    """
    tasks = [(task.on_device(), folds) for task, folds in tasks]
    untrained = Trained(Snapshot(network.params, network.batch_stats, None))
    parts: dict[int, list[Scored]] = {index: [] for index in scored_after}
    for fold in range(max(folds.max() for _, folds in tasks) + 1):
        model, teach = before, [(folds != fold).any() for _, folds in tasks]
        for index, (task, folds) in enumerate(tasks):
            if len(rows := task.rows[folds != fold]):
                # This model is also scored after any later task that teaches it nothing.
                is_scored, is_built_on = (
                    index in parts or not all(teach[index:]),
                    any(teach[index + 1 :]),
                )
                model, _ = learner.finish(
                    untrained,
                    model,
                    replace(task, rows=rows),
                    is_scored=is_scored,
                    is_built_on=is_built_on,
                )
            for earlier, own in tasks[: index + 1] if index in parts and model else ():
                if len(rows := earlier.rows[own == fold]):
                    assert model is not None
                    scorer, labels = Scorer(learner.traced, model), earlier.labels[own == fold]
                    guessed, _ = scorer.guesses(earlier.train, rows)
                    found = Scored(guessed, labels, scorer.calibration(earlier.train, rows))
                    parts[index].append(found)
    return {index: _together(found) for index, found in parts.items() if found}


def _together(parts: Sequence[Scored]) -> Scored:
    guessed, labels, calibrations = zip(*parts, strict=True)
    return Scored(np.concatenate(guessed), np.concatenate(labels), joined(*calibrations))
