"""Adapts one network from domain to domain. Each shift's student is the next one's teacher."""

import logging
from typing import Any

import jax
import numpy as np

from spma_jax.data.arrays import Domain
from spma_jax.data.dataset import Dataset, View
from spma_jax.errors import DivergedError, UsageError
from spma_jax.plan import MethodPlan
from spma_jax.shift.anchors import Anchors, Buffer
from spma_jax.shift.domains import Splits
from spma_jax.shift.hooks import HookedStudent, check_hooks
from spma_jax.shift.methods.spma import Spma, StudentStart
from spma_jax.shift.teacher import Teacher
from spma_jax.training import checkpoints, hosts
from spma_jax.training.calibration import Calibration
from spma_jax.training.devices import Devices
from spma_jax.training.inference import TrainedModel
from spma_jax.training.loop import Phase, Trained, Trainer
from spma_jax.training.procedure import Learner, Task, derive_rng, derive_seed

logger = logging.getLogger(__name__)


class Student:
    """One method. Between shifts, its *model* is a `Learner` whose memory is the anchor buffer."""

    def __init__(self, plan: MethodPlan, shape: Any, num_classes: int, devices: Devices) -> None:
        check_hooks(plan)
        plan.preset.check(plan.name)
        devices.require_shareable("batch_size", plan.settings.batch_size)
        if plan.preset.replay:
            devices.require_shareable("anchors.batch_size", plan.settings.anchors.batch_size)
        self.plan, self.teacher = plan, Teacher.of(plan.settings, shape, num_classes)

    def anchors(self, trainer: Trainer, folder: str, model: Learner[Buffer], seed: int) -> Anchors:
        """Built once from the buffer, and stored in `folder` for the methods to come."""
        buffer, settings = model.memory, self.plan.settings
        view = View.for_training(settings.data, buffer.inputs.shape[1:])
        data = Dataset(buffer.inputs, buffer.labels, np.uint32(0), view).unaugmented()
        origin = checkpoints.origin_of(model.params)
        if saved := checkpoints.latest_intact(trainer.checkpoint_folder(folder), origin):
            return saved.as_tree(Anchors.structure(data.view))
        outputs = self.teacher.outputs(model, data)
        if not np.isfinite(outputs.features).all():
            raise DivergedError(f"the teacher of {folder} has non-finite features")
        anchors = Anchors.build(data, outputs, settings.anchors, seed)
        checkpoints.save(trainer.checkpoint_folder(folder), 0, anchors, notes={"origin": origin})
        return anchors

    def task(self, train: Dataset, number: int, seed: int) -> Task:
        """The shift of that number, from 1. All methods get the same batches of it."""
        task_seed = derive_seed(seed, "student" if number == 1 else f"student {number}")
        settings, rows = self.plan.settings, np.arange(len(train.labels))
        return Task(train, rows, settings.epochs, settings.batch_size, task_seed)

    def phase(self, folder: str, title: str, task: Task) -> Phase:
        settings, method = self.plan.settings, self.plan.method
        training = self.teacher.model, settings.learning_rate, settings.weight_decay
        objective = self.plan.preset, settings.losses, settings.anchors.batch_size
        fields = *training, *objective, task.epochs, task.steps
        procedure = HookedStudent(*fields, method) if method else Spma(*fields)
        return Phase(folder, title, procedure, task)

    def adapt(self, trainer: Trainer, phase: Phase, model: Learner, anchors: Anchors) -> Trained:
        """Trains on one shift, and returns a model whose buffer holds that domain too."""
        preset, charts = self.plan.preset, jax.device_get(anchors.charts)
        is_exact = (charts.counts > 0) & (charts.counts <= charts.ranks + 1)
        if preset.chart and not preset.anchor_jitter and is_exact.any() and hosts.is_leader():
            logger.warning(
                f"{phase.title}: a chart has so few anchors that it fits them exactly, and its "
                "term can then swamp the loss. Store more anchors, or set the preset's chart to 0."
            )
        learner, seconds = trainer.fit(phase, StudentStart(model, anchors))
        per_class = self.plan.settings.anchors.per_class
        rng = derive_rng(int(phase.task.seed), "anchors")
        buffer = jax.device_get(model.memory).renewed(phase.task.train, per_class, rng)
        params = {name: learner.params[name] for name in model.params}  # without a method's own
        if share := self.plan.preset.teacher_share:
            params = jax.tree.map(lambda old, new: new + share * (old - new), model.params, params)
        return Trained(Learner(params, learner.batch_stats, buffer), seconds)


class DomainUpdate:
    """Adapts an exported model to a domain, as if that had been last in `data.new_sources`."""

    def __init__(
        self, model: TrainedModel, plan: MethodPlan, domain: Domain, source: str, devices: Devices
    ) -> None:
        if not plan.settings.epochs:
            raise UsageError("a new domain is learned only by training, so epochs must be above 0")
        if not model.stored_examples:
            raise UsageError("the model was exported without its anchors, which an update needs")
        self.class_names, self._model = model.class_names, model.learner
        self.domain = domain.matched_to(self.class_names, source, "the model")
        self._student = Student(plan, model.input_shape, len(self.class_names), devices)
        self._seed, number = plan.settings.seeds[0], int(self._model.memory.domains.max()) + 1
        task = self._student.task(Splits.of(self.domain, plan.settings).train, number, self._seed)
        self._phase = self._student.phase(f"update/{plan.name}", f"update by {plan.name}", task)
        self.steps = task.steps

    def learn(self, trainer: Trainer) -> tuple[Learner, Calibration | None]:
        """The new model, and how it scores this update's held-out images."""
        anchors = self._student.anchors(trainer, "update/anchors", self._model, self._seed)
        model = self._student.adapt(trainer, self._phase, self._model, anchors).learner
        settings = self._student.plan.settings
        test = Splits.of(self.domain, settings).test
        is_used = settings.calibrate and self.domain.test_origin == "held-out"
        rows = np.arange(len(test.labels) if is_used else 0)
        return model, Calibration.measured(
            self._student.teacher, model.replace(memory=None), test, rows
        )
