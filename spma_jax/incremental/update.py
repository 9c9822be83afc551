"""Teaches an exported model new classes, as one more task."""

from typing import Any, cast

import jax
import numpy as np

from spma_jax.data.arrays import Domain
from spma_jax.data.dataset import Dataset, View
from spma_jax.errors import UsageError
from spma_jax.incremental.cross_validation import can_cross_validate, cross_validated
from spma_jax.incremental.protocol import build_strategy
from spma_jax.incremental.strategy import Strategy, train_phases
from spma_jax.plan import MethodPlan
from spma_jax.training.calibration import Calibration, joined
from spma_jax.training.devices import Devices
from spma_jax.training.inference import TrainedModel
from spma_jax.training.loop import Trainer
from spma_jax.training.procedure import Learner, Task, derive_seed


class ClassUpdate:
    """Known classes keep their indices, and new ones follow them."""

    def __init__(
        self, model: TrainedModel, plan: MethodPlan, domain: Domain, source: str, devices: Devices
    ) -> None:
        settings, name, known = plan.settings, plan.name, model.class_names
        self.class_names = (*known, *(label for label in domain.class_names if label not in known))
        self.domain = domain.matched_to(self.class_names, source, "the model")
        self._strategy = strategy = build_strategy(plan, model.input_shape, len(self.class_names))
        strategy.check_batches(name, devices)
        blank, memory = strategy.blank_memory(), model.learner.memory
        if plan.preset._replay_size(settings) and not model.stored_examples:
            raise UsageError("the model holds no stored examples, which an update by replay needs")
        fits = strategy.layout(blank) == cast(Strategy, model.predictor).layout(memory)
        if not (fits and jax.tree.all(jax.tree.map(_fits_into, memory, blank))):
            raise UsageError(f"{name} with these settings cannot go on from what the model holds")
        strategy.check_classes(name, known, domain.class_names)
        self._model = model.learner.replace(memory=jax.tree.map(_padded_like, memory, blank))
        self._task = Task(
            Dataset.of(self.domain.train, View.for_training(settings.data, model.input_shape)),
            np.arange(len(domain.train.labels)),
            settings.epochs,
            settings.batch_size,
            derive_seed(settings.seeds[0], f"update {len(known)}"),
            drop_last=True,
        )
        if not settings.epochs and not strategy.adds_classes_untrained:
            raise UsageError(f"{name} learns a class only by training, so it needs epochs above 0")
        phases = strategy.later_phases(f"update/{name}", f"update by {name}", self._task)
        self._plan, self._phases = plan, phases if settings.epochs else []
        self.steps = sum(phase.task.steps for phase in self._phases)

    def learn(self, trainer: Trainer) -> tuple[Learner, Calibration | None]:
        """The new model, and how it scores images of this update that it has not learned from."""
        strategy, before, task = self._strategy, self._model, self._task
        model = strategy.finish(train_phases(trainer, self._phases, before), before, task).learner
        if not self._plan.settings.calibrate:
            return model, None
        test = Dataset.of(self.domain.test, task.train.view).unaugmented()
        rows = np.arange(len(test.labels) if self.domain.test_origin == "held-out" else 0)
        found = Calibration.measured(strategy, model, test, rows)
        if can_cross_validate(self._plan, task):
            found = joined(found, cross_validated(strategy, before, before, task))
        return model, found


def _fits_into(array: np.ndarray, larger: Any) -> bool:
    return array.ndim == larger.ndim and all(np.less_equal(array.shape, larger.shape))


def _padded_like(array: np.ndarray, larger: Any) -> np.ndarray:
    padded = np.zeros_like(larger, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded
