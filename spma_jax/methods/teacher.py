"""The teacher: a classifier trained on the old data."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from spma_jax.data.dataset import Dataset
from spma_jax.methods.classifying import ClassifierProcedure, cross_entropy
from spma_jax.models.layers import Training
from spma_jax.training.inference import accuracy, fresh_variables, predict_rows
from spma_jax.training.procedure import Learner, Report, Step, Task, derive_seed


class BestEpoch(NamedTuple):
    variables: dict[str, Any]
    accuracy: Any


@dataclass(frozen=True)
class Teacher(ClassifierProcedure):
    """Ends with the last epoch's weights or, if the task holds data out, the best on that."""

    def start_task(self, previous: None, task: Task) -> Learner:
        seed = derive_seed(int(task.seed), "weights")
        variables = fresh_variables(self.model, task.train.first_row(), seed)
        learner = Learner(*task.starting_variables(variables))
        if task.held_out is None:
            return learner
        return learner.replace(memory=BestEpoch(learner.variables, np.array(-1, np.float32)))

    def loss(self, learner: Learner, step: Step) -> tuple[jax.Array, Report]:
        training = Training(step.share(step.mask), step.axis_name)
        outputs, updated = self.model.apply(
            learner.variables, step.inputs, training, rngs=step.rngs, mutable=["batch_stats"]
        )
        loss = cross_entropy(step.gather(outputs.logits), step.labels, step.mask)
        return loss, Report({"cross_entropy": loss}, updated["batch_stats"])

    def acts_before(self, epoch: int, task: Task) -> bool:
        return task.held_out is not None and epoch > 0

    def start_epoch(self, learner: Learner, task: Task, epoch: int) -> Learner:
        assert task.held_out is not None
        return learner.replace(memory=self._best_epoch(learner, task.held_out))

    def end_task(self, learner: Learner, task: Task) -> Learner:
        if task.held_out is None:
            return learner
        best = self._best_epoch(learner, task.held_out)
        return Learner(**best.variables, memory=best)

    def _best_epoch(self, learner: Learner, held_out: Dataset) -> BestEpoch:
        logits = predict_rows(self, learner, held_out).logits
        score = np.array(accuracy(logits, held_out.labels), np.float32)
        return (
            BestEpoch(learner.variables, score)
            if score > learner.memory.accuracy
            else learner.memory
        )
