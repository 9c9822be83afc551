"""The teacher: a classifier trained on the old data."""

from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import jax
import numpy as np
import optax

from spma_jax._maths.rows import cross_entropy
from spma_jax.data.dataset import Dataset
from spma_jax.networks.architectures import Classifier, Outputs
from spma_jax.networks.backbones import build_backbone
from spma_jax.networks.layers import Training
from spma_jax.settings.fields import Rate, Weight
from spma_jax.settings.shift import ShiftSettings
from spma_jax.shift.anchors import Buffer
from spma_jax.training.inference import (
    Predictor,
    accuracy,
    fresh_variables,
    map_rows,
    variable_shapes,
)
from spma_jax.training.procedure import Learner, Procedure, Report, Step, Task


@dataclass(frozen=True)
class ClassifierTraining(Procedure):
    """What the teacher and the students have in common."""

    model: Classifier
    learning_rate: Rate
    weight_decay: Weight

    def predict(self, learner: Learner, inputs: jax.Array) -> Outputs:
        return cast(Outputs, self.model.apply(learner.variables, inputs))

    def features(self, model: Learner, inputs: jax.Array) -> jax.Array:
        return self.predict(model, inputs).features


class BestEpoch(NamedTuple):
    variables: dict[str, Any]
    accuracy: Any


@dataclass(frozen=True)
class Teacher(ClassifierTraining, Predictor):
    """Ends with the last epoch's weights or, if the task holds data out, the best on that."""

    @classmethod
    def of(cls, settings: ShiftSettings, shape: tuple[int, ...], num_classes: int) -> "Teacher":
        backbone, layer = build_backbone(settings, shape), settings.model.feature_layer
        model = Classifier(backbone, settings.model.feature_dim, num_classes, layer)
        return cls(model, settings.teacher_learning_rate, settings.weight_decay)

    def optimizer(self) -> optax.GradientTransformation:
        return optax.adamw(self.learning_rate, weight_decay=self.weight_decay)

    def start_task(self, previous: None, task: Task) -> Learner:
        seed = task.seed_for("weights")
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

    def outputs(self, model: Learner, data: Dataset) -> Outputs:
        """For all of the data. Students differ only in their training, and so share this pass."""
        rows = np.arange(len(data.labels))
        return map_rows(Teacher.predict, self, model.replace(memory=None), data, rows)

    def scores(self, model: Learner, inputs: jax.Array) -> jax.Array:
        return self.predict(model, inputs).logits

    def blank_model(self, row: Dataset, stored_examples: int) -> Learner:
        variables = variable_shapes(self.model, row)
        rows = np.zeros(stored_examples, np.int32)
        buffer = Buffer(row.inputs[rows], rows, rows) if stored_examples else None
        return Learner(variables["params"], variables.get("batch_stats", {}), buffer)

    def _best_epoch(self, learner: Learner[BestEpoch], held_out: Dataset) -> BestEpoch:
        score = accuracy(self.outputs(learner, held_out).logits, held_out.labels)
        now = BestEpoch(learner.variables, np.array(score, np.float32))
        return now if now.accuracy > learner.memory.accuracy else learner.memory
