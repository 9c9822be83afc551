"""Calibrates a closed-form head on a task's own rows, each scored by a fit that left it out."""

from dataclasses import replace

import numpy as np

from spma_jax.data.arrays import places_in_class
from spma_jax.incremental.strategy import Strategy
from spma_jax.plan import MethodPlan
from spma_jax.training.calibration import Calibration, joined
from spma_jax.training.procedure import Learner, Task

_FOLDS = 5


def can_cross_validate(plan: MethodPlan, task: Task) -> bool:
    """Only where a fit takes no training, and no pass through a backbone."""
    is_frozen = plan.settings.model.trainable == "none" and task.train.view is None
    return plan.preset.keeps_sums and is_frozen


def cross_validated(
    strategy: Strategy, trained: Learner, before: Learner | None, task: Task
) -> Calibration | None:
    folds, task = places_in_class(task.labels) % _FOLDS, task.on_device()
    # A class's only row cannot be left out.
    folds[np.bincount(task.labels)[task.labels] == 1] = -1
    parts = []
    for fold in np.unique(folds[folds >= 0]):
        model = strategy.end_task(trained, before, replace(task, rows=task.rows[folds != fold]))
        parts.append(Calibration.measured(strategy, model, task.train, task.rows[folds == fold]))
    return joined(*parts)
