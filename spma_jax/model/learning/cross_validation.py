"""Scores and calibrates a closed-form head on its own examples, each by a fit that left it out."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from spma_jax.data.arrays import digest_keys, places_in_class
from spma_jax.model.learning.calibration import MOST_EXAMPLES, Calibration, even_sample, joined
from spma_jax.model.learning.learner import Learner, Trained
from spma_jax.model.learning.requirements import memory_size
from spma_jax.model.learning.scoring import Scorer
from spma_jax.model.learning.state import State
from spma_jax.training.task import Task

FOLDS = 5
# From so many examples on, one fold is enough to calibrate a head, or one that is slow to solve.
_MANY, _MANY_FOR_A_LARGE_HEAD = 2500, 500
_LARGE_HEAD = 2**22  # values


class Scored(NamedTuple):
    """The left-out examples of all tasks so far."""

    guesses: np.ndarray
    labels: np.ndarray
    rows: np.ndarray  # of each one's own task
    calibration: Calibration | None


def folds_of(labels: np.ndarray, digests: np.ndarray, known: int = 0) -> np.ndarray:
    """Returns each example's fold, which equal ones share.

    A class's only example cannot be left out, and gets -1, unless it is of the first `known`.
    """
    _, firsts, groups = np.unique(digest_keys(digests), return_index=True, return_inverse=True)
    # Groups are numbered by their digests, and so lie in a random order.
    folds = (places_in_class(labels[firsts]) % FOLDS)[groups]
    is_spread = np.bincount(labels, folds) > 0
    is_fixed = np.bincount(groups, ~is_spread[labels] & (labels >= known)) > 0
    return np.where(is_fixed[groups], -1, folds)


def finished_and_calibrated(
    learner: Learner, untrained: Trained, before: State | None, task: Task
) -> tuple[State, Calibration | None]:
    """Ends a task, and scores enough of its examples without them to calibrate the head.

    Where five fits would be slow, it scores one fold before it learns that too.
    """
    count, is_large = len(task.rows), memory_size(learner) > _LARGE_HEAD
    is_slow = count >= _MANY or (is_large and (before or count >= _MANY_FOR_A_LARGE_HEAD))
    if not (learner.keeps_sums and is_slow):
        scored = cross_validated(learner, untrained, before, [task], [0], scores_all=False)
        return learner.finish(untrained, before, task)[0], scored[0].calibration if scored else None
    keys, first = digest_keys(_digests(task)), np.flatnonzero(_folds(task, before) == 0)
    is_held = np.isin(keys, keys[first[even_sample(task.labels[first])]])
    state, found = before, None
    for rows, is_scored_first in ((task.rows[~is_held], False), (task.rows[is_held], True)):
        if len(rows):
            if is_scored_first and state:
                found = Scorer(learner.traced, state).calibration(task.train, rows, task)
            state, _ = learner.finish(untrained, state, replace(task, rows=rows))
    assert state is not None
    return state, found


def cross_validated(
    learner: Learner,
    untrained: Trained,
    before: State | None,
    tasks: Sequence[Task],
    scored_after: Collection[int],
    *,
    scores_all: bool = True,
) -> dict[int, Scored]:
    """Learns the tasks once for each fold, and scores that fold after some of them.

    Args:
      learner: the head's.
      untrained: the network, which never changes.
      before: the model that the first task adds to, if any.
      tasks: each with its digests.
      scored_after: the indices of tasks.
      scores_all: if False, it takes only as many folds as a calibration can hold.
    """
    folded = [(task.on_device(), _folds(task, before)) for task in tasks]
    count = max(folds.max() for _, folds in folded) + 1
    if not scores_all:
        count = min(count, -(-FOLDS * MOST_EXAMPLES // sum(len(task.rows) for task in tasks)))
    parts: dict[int, list[Scored]] = {index: [] for index in scored_after}
    for fold in range(count):
        model, teach = before, [(folds != fold).any() for _, folds in folded]
        for index, (task, folds) in enumerate(folded):
            if len(rows := task.rows[folds != fold]):
                model, _ = learner.finish(
                    untrained,
                    model,
                    replace(task, rows=rows),
                    # This model is also scored after any later task that teaches it nothing.
                    is_scored=index in parts or not all(teach[index:]),
                    is_built_on=any(teach[index + 1 :]),
                )
            for earlier, own in folded[: index + 1] if index in parts and model else ():
                if len(rows := earlier.rows[own == fold]):
                    assert model is not None
                    scorer, labels = Scorer(learner.traced, model), earlier.labels[own == fold]
                    guessed = scorer.guesses(earlier.train, rows)[0] if scores_all else rows[:0]
                    calibration = scorer.calibration(earlier.train, rows, earlier)
                    parts[index].append(Scored(guessed, labels, rows, calibration))
    return {index: _together(found) for index, found in parts.items() if found}


def _digests(task: Task) -> np.ndarray:
    return np.asarray(task.digests)[task.rows]


def _folds(task: Task, before: State | None) -> np.ndarray:
    return folds_of(task.labels, _digests(task), int(before.seen.sum()) if before else 0)


def _together(parts: Sequence[Scored]) -> Scored:
    *columns, calibrations = zip(*parts, strict=True)
    guessed, labels, rows = map(np.concatenate, columns)
    return Scored(guessed, labels, rows, joined(*calibrations))
