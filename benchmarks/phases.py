"""The phases that are timed, on noise, with all that the library's step takes."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from benchmarks.cases import EPOCHS_PER_REFRESH, TIMED_EPOCH, Case
from spma_jax.data.dataset import Dataset, View
from spma_jax.experiment.config.loading import get_config, to_settings
from spma_jax.model.learning.learner import Learner
from spma_jax.model.learning.state import State
from spma_jax.model.recipes.recipe import resolve
from spma_jax.training.devices import Devices
from spma_jax.training.dispatch import dispatch_length, dispatches
from spma_jax.training.loop import Job, Snapshot, Trainer
from spma_jax.training.progress import Progress
from spma_jax.training.replay import StoredExamples
from spma_jax.training.step import Carry, compiled_steps
from spma_jax.training.task import Task

CLASSES, SHAPE = 10, (32, 32, 3)


def noise(count: int, view: View | None, seed: int) -> Dataset:
    images = np.random.RandomState(seed).randint(0, 256, (count, *SHAPE), dtype=np.uint8)
    return Dataset(images, np.arange(count, dtype=np.int32) % CLASSES, np.uint32(0), view)


@dataclass(frozen=True)
class _Idle(Trainer):
    """Collects the jobs that it is given, and trains none."""

    jobs: list[Job] = field(default_factory=list)

    def fit(self, job: Job) -> tuple[Snapshot, float]:
        self.jobs.append(job)
        return job.start, 0.0


def job_of(learner: Learner, task: Task, before: State | None = None, weights: Any = None) -> Job:
    """Returns the job with which the learner begins a first task, or the one after `before`."""
    trainer = _Idle(Devices(1), Progress(0))
    if before is None:
        learner.train_first(trainer, task, weights, "timed", "timed")
    else:
        learner.train_later(trainer, before, task, "timed", "timed")
    return trainer.jobs[0]


def untrained(learner: Learner, task: Task) -> State:
    """Returns a state with the weights that a first task starts from."""
    start, blank = job_of(learner, task).start, learner.blank
    params = {name: start.params[name] for name in blank.network.params}
    return blank.replace(
        network=blank.network.replace(params=params, batch_stats=start.batch_stats)
    )


def fresh_carry(job: Job) -> Carry:
    params, batch_stats = job.start.params, job.start.batch_stats
    carry = Carry(params, batch_stats, jax.jit(job.objective.optimizer().init)(params))
    return jax.device_put(carry, may_alias=False)


def spma_job(learner: Learner, images: int, settings: Any) -> Job:
    task = Task(noise(images, View(shift=settings.shift), 0), np.arange(images), np.uint32(1))
    old = noise(settings.presets["spma_og"]["replay"], View(), 1)
    stored = StoredExamples(old.inputs, old.labels, np.array(len(old.labels), np.int32))
    teacher = untrained(learner, task).replace(seen=np.ones(CLASSES, bool), replay=stored)
    job = job_of(learner, task, teacher)
    # Away from the teacher, so that no term is zero when the two sides are compared.
    memory, anchors = job.start.memory, job.start.memory.anchors
    factors = np.float32(np.random.RandomState(2).uniform(0.8, 1.2, anchors.features.shape))
    memory = memory._replace(anchors=anchors._replace(features=anchors.features * factors))
    return job._replace(start=job.start._replace(memory=memory))


def gatf_job(learner: Learner, images: int) -> Job:
    task = Task(noise(images, learner.view, 0), np.arange(images), np.uint32(1), drop_last=True)
    return job_of(learner, task, untrained(learner, task))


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
        config.update(batch_size=case.batch_size, precision=case.precision)
        config.model.update(width=case.width, stem=case.stem)
        self.settings = to_settings(config)
        self.learner = learner = Learner.of(resolve(self.settings, case.method), SHAPE, CLASSES)
        if case.method == "gatf":
            self.job = job = gatf_job(learner, case.images)
        else:
            self.job = job = spma_job(learner, case.images, self.settings)
        self.task, self.start = job.task, job.start
        if solves and 0 in job.hooked_epochs:
            self.start = job.start_epoch(job.start, 0)
        self.constants: Any = jax.device_put(job.constants(self.start))
        length = dispatch_length(job.task, case.steps_per_dispatch)
        positions = next(dispatches(job.task, 0, job.task.steps, length))
        self.positions = jax.device_put(
            positions._replace(epoch=np.full_like(positions.epoch, TIMED_EPOCH))
        )
        self.carry = fresh_carry(job)

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self.carry, self.constants, self.positions, self.task.train

    def compile(self) -> Any:
        steps = compiled_steps(self.job.objective, Devices(1))
        self.values = steps.values
        return steps.for_arguments(*self.arguments).lower(self.values, *self.arguments).compile()

    def run(self, compiled: Any, steps: int = 1) -> dict[str, float]:
        """Repeats the first dispatch for so many steps, and returns its first step's terms."""
        for _ in range(0, steps, len(self.positions.step)):
            self.carry, terms = compiled(self.values, *self.arguments)
        jax.block_until_ready(self.carry)
        return {name: float(values[0]) for name, values in jax.device_get(terms).items()}
