"""Teaches an exported model new classes, as one more task."""

from typing import Any, cast

import jax
import numpy as np

from spma_jax.data.arrays import Domain
from spma_jax.data.dataset import Dataset, View
from spma_jax.experiment.plan import MethodPlan
from spma_jax.incremental.run import build_strategy
from spma_jax.incremental.strategy import Strategy, train_phases
from spma_jax.model.calibration import Calibration, joined
from spma_jax.model.cross_validation import can_cross_validate, cross_validated, folds_of
from spma_jax.system.errors import UsageError
from spma_jax.training.devices import Devices
from spma_jax.training.inference import TrainedModel
from spma_jax.training.loop import Trainer
from spma_jax.training.procedure import Learner, Task, derive_seed


class ClassUpdate:
    """Known classes keep their indices, and new ones follow them."""

    def __init__(
        self, model: TrainedModel, plan: MethodPlan, domain: Domain, devices: Devices
    ) -> None:
        """`domain` has the model's classes and then any new ones, and digested training rows."""
        settings, name, known = plan.settings, plan.name, model.class_names
        self._domain, self._known, names = domain, len(known), domain.class_names
        self._strategy = strategy = build_strategy(plan, model.input_shape, len(names))
        strategy.check_memory(name)
        strategy.check_batches(name, devices)
        blank, memory = strategy.blank_memory(), model.learner.memory
        fits = strategy.layout(blank) == cast(Strategy, model.predictor).layout(memory)
        if not (fits and jax.tree.all(jax.tree.map(_fits_into, memory, blank))):
            raise UsageError(f"{name} with these settings cannot go on from what the model holds")
        strategy.check_classes(name, known, tuple(names[k] for k in np.unique(domain.train.labels)))
        self._model = model.learner.replace(memory=jax.tree.map(_padded_like, memory, blank))
        self._task = Task(
            Dataset.of(domain.train, View.for_training(settings.data, model.input_shape)),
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

    def learn(
        self, trainer: Trainer, old: Calibration | None
    ) -> tuple[Learner, Calibration | None]:
        """The new model, and its calibration as far as that is known.

        The `old` calibration holds only while the network stays as it is.
        """
        strategy, before, task, domain = self._strategy, self._model, self._task, self._domain
        model = strategy.finish(train_phases(trainer, self._phases, before), before, task).learner
        carried = None
        if old and not self._phases:
            carried = old.carried(strategy.drawn_scores(before), strategy.drawn_scores(model))
        if not self._plan.settings.calibrate:
            return model, carried
        test = Dataset.of(domain.test, task.train.view).unaugmented()
        rows = np.arange(len(test.labels) if domain.test_origin == "held-out" else 0)
        found = Calibration.measured(strategy, model, test, rows)
        if can_cross_validate(self._plan, domain.input_shape):
            folds = folds_of(task.labels, np.asarray(domain.train.digests), self._known)
            scored = cross_validated(strategy, before, before, [(task, folds)], [0])
            found = joined(found, *(each.calibration for each in scored.values()))
        covers_all = found and found.covers(len(domain.class_names))
        return model, joined(carried, found) if carried or covers_all else None


def _fits_into(array: np.ndarray, larger: Any) -> bool:
    return array.ndim == larger.ndim and all(np.less_equal(array.shape, larger.shape))


def _padded_like(array: np.ndarray, larger: Any) -> np.ndarray:
    padded = np.zeros_like(larger, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded
