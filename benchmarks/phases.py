"""The phases that are timed, on noise, with all that the library's step takes."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from benchmarks.cases import EPOCHS_PER_REFRESH, TIMED_EPOCH, Case
from spma_jax.data.dataset import Dataset, View
from spma_jax.experiment.config.loading import get_config, to_settings
from spma_jax.experiment.plan import plan_method
from spma_jax.incremental.run import build_strategy
from spma_jax.networks.architectures import Classifier
from spma_jax.networks.backbones import ResNet
from spma_jax.shift.anchors import Anchors
from spma_jax.shift.methods.spma import Spma, StudentStart
from spma_jax.shift.teacher import Teacher
from spma_jax.training.devices import Devices
from spma_jax.training.dispatch import dispatch_length, dispatches
from spma_jax.training.procedure import Procedure, Task
from spma_jax.training.step import Carry, compiled_steps

CLASSES = 10


def noise(count: int, view: View, seed: int) -> Dataset:
    images = np.random.RandomState(seed).randint(0, 256, (count, 32, 32, 3), dtype=np.uint8)
    return Dataset(images, np.arange(count, dtype=np.int32) % CLASSES, np.uint32(0), view)


def spma_phase(case: Case, settings: Any) -> tuple[Procedure, Any, Task]:
    data = noise(case.images, View(shift=settings.shift), 0).on_device()
    task = Task(data, np.arange(case.images), settings.epochs, case.batch_size, np.uint32(1))
    model = Classifier(
        ResNet(case.width, case.stem, dtype=case.precision), settings.model.feature_dim, CLASSES
    )
    optimiser = model, settings.learning_rate, settings.weight_decay
    teacher = Teacher(*optimiser)
    learner, old = teacher.start_task(None, task), noise(settings.presets.spma_og.replay, View(), 1)
    anchors = Anchors.build(old, teacher.outputs(learner, old), settings.anchors, seed=0)
    # Away from the teacher, so that no term is zero when the two sides are compared.
    rng = np.random.RandomState(2)
    outputs = jax.tree.map(
        lambda x: x * np.float32(rng.uniform(0.8, 1.2, x.shape)), anchors.teacher
    )
    objective = settings.presets.spma_og, settings.losses, case.anchor_batch_size
    method = Spma(*optimiser, *objective, task.epochs, task.steps)
    return method, StudentStart(learner, anchors.replace(teacher=outputs)), task


def gatf_phase(case: Case, settings: Any) -> tuple[Procedure, Any, Task]:
    view = View(None, settings.data.crop_padding, True, True, settings.data.mean, settings.data.std)
    data = noise(case.images, view, 0).on_device()
    rows = np.arange(case.images)
    task = Task(data, rows, settings.epochs, case.batch_size, np.uint32(1), drop_last=True)
    model = replace(settings.model, width=case.width, stem=case.stem)
    settings = replace(settings, model=model, precision=case.precision, batch_size=case.batch_size)
    strategy = build_strategy(plan_method(settings, "gatf"), (32, 32, 3), CLASSES)
    return strategy.later[0], strategy.first.start_task(None, task), task


class Workload:
    def __init__(self, case: Case, *, solves: bool = True) -> None:
        """Unless it `solves`, GATF's anchor stays zero."""
        config = get_config("cifar100_incremental" if case.method == "gatf" else "cifar10_shift")
        config.epochs = case.epochs or EPOCHS_PER_REFRESH
        if case.method == "gatf":
            if case.batch_size < config.batch_size:
                # Anti-collapse needs more rows than features.
                config.model.feature_dim = min(32, case.batch_size // 2)
            config.transport.refreshes = max(config.epochs // EPOCHS_PER_REFRESH, 1)
        else:
            config.anchors.batch_size = case.anchor_batch_size
        self.settings = to_settings(config)
        build = gatf_phase if case.method == "gatf" else spma_phase
        self.method, self.previous, self.task = method, previous, task = build(case, self.settings)
        self.learner = learner = method.start_task(previous, task)
        if solves and method.acts_before(0, task):
            self.learner = learner = method.start_epoch(learner, task, 0)
        self.memory = jax.device_put(method.memory_for_steps(learner.memory))
        length = dispatch_length(task, case.steps_per_dispatch)
        positions = next(dispatches(task, 0, task.steps, length))
        self.positions = jax.device_put(
            positions._replace(epoch=np.full_like(positions.epoch, TIMED_EPOCH))
        )
        optimizer = jax.jit(method.optimizer().init)(learner.params)
        start = Carry(learner.params, learner.batch_stats, optimizer)
        self.carry = jax.device_put(start, may_alias=False)

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self.carry, self.memory, self.positions, self.task.train

    def compile(self) -> Any:
        steps = compiled_steps(self.method, Devices(1))
        self.values = steps.values
        return steps.for_arguments(*self.arguments).lower(self.values, *self.arguments).compile()

    def run(self, compiled: Any, steps: int = 1) -> dict[str, float]:
        """Repeats the first dispatch for so many steps, and returns its first step's terms."""
        for _ in range(0, steps, len(self.positions.step)):
            self.carry, terms = compiled(self.values, *self.arguments)
        jax.block_until_ready(self.carry)
        return {name: float(values[0]) for name, values in jax.device_get(terms).items()}
