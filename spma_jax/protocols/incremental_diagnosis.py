"""Goes back to the old tasks' images for the diagnostics. Nothing here may reach learning."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from spma_jax.gaussians import ClassGaussians
from spma_jax.methods.gaussian_classes import task_gaussians
from spma_jax.methods.strategy import Strategy
from spma_jax.protocols import diagnostics
from spma_jax.protocols.incremental_data import TaskSequence
from spma_jax.protocols.incremental_scores import score_rows
from spma_jax.training.procedure import Learner, Task


@dataclass(frozen=True)
class Diagnosis:
    strategy: Strategy
    sequence: TaskSequence
    holdout: float

    def of(self, index: int, before: Learner, kept: Learner) -> dict[str, Any]:
        """From what was kept before that task, and after it."""
        found: dict[str, Any] = self._score_held_out(index, kept)
        earlier, memory = map(self.strategy.learned_memory, (before, kept))
        first, old_tasks = self.strategy.first, map(self._task, range(index))
        if isinstance(memory, ClassGaussians):
            found |= diagnostics.covariance_health(memory)
            if truths := [task_gaussians(first, kept, task) for task in old_tasks]:
                found |= diagnostics.transport_errors(earlier, memory, truths)
        elif index and np.shape(memory.get("means")) == (
            first.num_classes,
            self.strategy.network.feature_dim,
        ):
            means = [self._true_means(kept, task) for task in old_tasks]
            found |= diagnostics.mean_drift(earlier["means"], memory["means"], means)
        return found

    def _score_held_out(self, index: int, kept: Learner) -> dict[str, float]:
        correct: list[bool] = []
        for task in range(index + 1):
            if len(rows := self.sequence.held_out(task, self.holdout)):
                data = self._task(task).train.unaugmented()
                guesses = score_rows(self.strategy, kept, data, rows).argmax(1)
                correct += list(guesses == np.asarray(data.labels)[rows])
        return {"held_out_accuracy": float(np.mean(correct))} if correct else {}

    def _true_means(self, kept: Learner, task: Task) -> tuple[np.ndarray, np.ndarray]:
        features = self.strategy.mean_features(kept, task)
        classes = np.unique(labels := np.asarray(task.train.labels)[task.rows])
        return classes, np.stack([features[labels == label].mean(0) for label in classes])

    def _task(self, index: int) -> Task:
        return self.sequence.task(index, self.holdout).on_device()
