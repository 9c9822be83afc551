"""Adapts one network from domain to domain. Each shift's student is the next one's teacher."""

from typing import Any

import jax
import numpy as np

from spma_jax.data.arrays import Domain
from spma_jax.data.dataset import Dataset, View
from spma_jax.experiment.plan import MethodPlan
from spma_jax.experiment.shift.domains import Splits
from spma_jax.model.calibration import Calibration
from spma_jax.shift.anchors import Anchors, Buffer
from spma_jax.shift.hooks import HookedStudent, check_hooks
from spma_jax.shift.methods.spma import Spma, StudentStart
from spma_jax.shift.teacher import Teacher
from spma_jax.storage import checkpoints
from spma_jax.system.errors import DivergedError, UsageError
from spma_jax.training.devices import Devices
from spma_jax.training.inference import TrainedModel
from spma_jax.training.loop import Phase, Trained, Trainer
from spma_jax.training.procedure import Learner, Task, derive_rng, derive_seed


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
        self, model: TrainedModel, plan: MethodPlan, domain: Domain, devices: Devices
    ) -> None:
        """`domain` has the model's classes."""
        if not plan.settings.epochs:
            raise UsageError("a new domain is learned only by training, so epochs must be above 0")
        self._student = Student(plan, model.input_shape, len(model.class_names), devices)
        self._model, self._seed = model.learner, plan.settings.seeds[0]
        self._splits = Splits.of(domain, plan.settings)
        self._calibrates = plan.settings.calibrate and domain.test_origin == "held-out"
        number = int(model.learner.memory.domains.max()) + 1 if model.stored_examples else 1
        task = self._student.task(self._splits.train, number, self._seed)
        self._phase = self._student.phase(f"update/{plan.name}", f"update by {plan.name}", task)
        self.steps = task.steps

    def learn(self, trainer: Trainer, _: Calibration | None) -> tuple[Learner, Calibration | None]:
        """The new model, and how it scores this update's held-out images."""
        start, task, test = self._model, self._phase.task, self._splits.test
        if lacks_anchors := start.memory is None:  # The method reads none, so any will do.
            per_class, rng = self._student.plan.settings.anchors.per_class, np.random.RandomState(0)
            start = start.replace(memory=Buffer.draw(task.train, task.rows, per_class, rng))
        anchors = self._student.anchors(trainer, "update/anchors", start, self._seed)
        model = self._student.adapt(trainer, self._phase, start, anchors).learner
        network, rows = model.replace(memory=None), np.arange(len(test.labels) * self._calibrates)
        found = Calibration.measured(self._student.teacher, network, test, rows)
        covers_all = found and found.covers(self._student.teacher.model.num_classes)
        return network if lacks_anchors else model, found if covers_all else None
