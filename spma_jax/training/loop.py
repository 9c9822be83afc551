"""The one loop. It trains any method on a task, and resumes where it was stopped."""

import contextlib
import functools
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from spma_jax.errors import DivergedError
from spma_jax.training import checkpoints, hosts
from spma_jax.training.allocator import return_freed_memory
from spma_jax.training.devices import Devices
from spma_jax.training.feed import Feed
from spma_jax.training.interrupts import Interrupts
from spma_jax.training.logs import TermLog
from spma_jax.training.procedure import Learner, Procedure, Task
from spma_jax.training.progress import Progress
from spma_jax.training.step import Carry, Epoch, compiled_step

# Hosts must agree on when to save, and asking the others stalls the devices.
_STEPS_BETWEEN_POLLS = 16


class State(NamedTuple):
    """The contents of a checkpoint."""

    learner: Learner
    optimizer: optax.OptState


class Trained(NamedTuple):
    learner: Learner
    seconds: float  # over all launches, compilation included


@dataclass(frozen=True)
class Trainer:
    """What the phases of one launch share. A phase is named by a path, such as seed7/teacher."""

    workdir: Path
    devices: Devices
    progress: Progress
    interrupts: Interrupts
    checkpoint_seconds: float
    log_every: int

    def checkpoint_folder(self, phase: str) -> Path:
        return self.workdir / "checkpoints" / phase

    def fit(self, phase: str, method: Procedure, previous: Any, task: Task) -> Trained:
        """Trains what remains of a phase, which for a finished one is nothing."""
        learner = method.start_task(previous, task)
        state = State(learner, _fresh_optimizer(method, learner.params))
        step, seconds = 0, 0.0
        if saved := checkpoints.latest(self.checkpoint_folder(phase)):
            state, step, seconds = saved.as_tree(state), saved.step, saved.seconds
            position = f"resuming after step {step} of {task.steps}"
            self.progress.say(f"{phase}: {position if step < task.steps else 'trained already'}")
        self.progress.start_phase(phase, step)
        if step == task.steps:
            return Trained(state.learner, seconds)

        folder = self.workdir / "logs" / phase if hosts.is_leader() else None
        log = hosts.on_all(lambda: TermLog(folder, step, task.steps, self.log_every))
        fitting = _Fitting(self, phase, method, task, log, step, seconds)
        with self.interrupts.deferred(), contextlib.closing(log):
            try:
                return fitting.run(state)
            except DivergedError as error:
                kept = fitting.saved_step
                outcome = f"Its checkpoint of step {kept} is kept." if kept else "It saved nothing."
                raise DivergedError(f"{phase} diverged: {error}. {outcome}") from None


@dataclass
class _Fitting:
    """One launch's work on one phase."""

    trainer: Trainer
    phase: str
    method: Procedure
    task: Task
    log: TermLog
    step: int
    earlier_seconds: float

    def __post_init__(self) -> None:
        self.saved_step, self.saved_at = self.step, time.monotonic()
        self.began_at = self.saved_at - self.earlier_seconds

    def run(self, state: State) -> Trained:
        task, method = self.task, self.method
        feed = Feed(task.train, self.trainer.devices)
        self._place(state)
        while self.step < task.steps:
            epoch, position = divmod(self.step, task.steps_per_epoch)
            if position == 0 and method.acts_before(epoch, task):
                learner, optimizer = self._state()
                self._place(State(method.start_epoch(learner, task, epoch), optimizer))
            self._finish_epoch(epoch, feed)
        self.log.flush()
        learner, optimizer = self._state()
        state = State(method.end_task(learner, task), optimizer)
        self._save(state)
        return Trained(state.learner, self.saved_at - self.began_at)

    def _place(self, state: State) -> None:
        learner, place = state.learner, self.trainer.devices.place_state
        carry = Carry(learner.params, learner.batch_stats, state.optimizer, np.int32(self.step))
        # The step consumes its carry, whose arrays the memory or the caller may still hold.
        self.carry, self.memory = place((_copy(carry), learner.memory))

    def _state(self) -> State:
        carry, memory = self.trainer.devices.single_copy((self.carry, self.memory))
        return State(Learner(carry.params, carry.batch_stats, memory), carry.optimizer)

    def _finish_epoch(self, epoch: int, feed: Feed) -> None:
        trainer, task = self.trainer, self.task
        train_step = compiled_step(self.method, trainer.devices.size)
        first_step = epoch * task.steps_per_epoch
        return_freed_memory()
        batches = epoch_batches(task, epoch)
        schedule = (batches, np.int32(epoch), np.int32(first_step), task.seed)
        plan = Epoch(self.memory, *trainer.devices.place(schedule))
        for data in feed.batches(batches[self.step - first_step : task.steps_per_epoch]):
            self.carry, terms = train_step(self.carry, plan, data)
            self.step += 1
            self.log.add(self.step, epoch + 1, terms)
            trainer.progress.advance(ends_phase=self.step == task.steps)
            # The last step is saved after `end_task`, and so marks the phase as finished.
            if self.step < task.steps and self._should_save():
                self._save(self._state())
                trainer.interrupts.check()

    def _should_save(self) -> bool:
        trainer = self.trainer
        if trainer.devices.hosts > 1 and self.step % _STEPS_BETWEEN_POLLS:
            return False
        overdue = time.monotonic() - self.saved_at >= trainer.checkpoint_seconds
        return hosts.any_of(overdue or trainer.interrupts.requested)

    def _save(self, state: State) -> None:
        self.log.flush()
        state = jax.device_get(state)
        for path, array in jax.tree.leaves_with_path(state.learner.variables):
            if not np.isfinite(array).all():
                name = checkpoints.array_name(path)
                raise DivergedError(f"{name} is not finite after step {self.step}")
        folder = self.trainer.checkpoint_folder(self.phase)
        checkpoints.save(folder, self.step, state, time.monotonic() - self.began_at)
        self.saved_step, self.saved_at = self.step, time.monotonic()


def epoch_batches(task: Task, epoch: int) -> np.ndarray:
    """The task's rows, shuffled for this epoch, as (steps, batch size).

    -1 pads them to the length of the data, so that the shape does not depend on the rows.
    """
    order = np.random.RandomState([int(task.seed), epoch]).permutation(task.rows)
    size = len(task.train.labels)
    padded = np.pad(order, (0, size + -size % task.batch_size - len(order)), constant_values=-1)
    return padded.astype(np.int32).reshape(-1, task.batch_size)


@functools.partial(jax.jit, static_argnums=0)
def _fresh_optimizer(method: Procedure, params: Any) -> optax.OptState:
    return method.optimizer().init(params)


@jax.jit
def _copy(carry: Carry) -> Carry:
    return jax.tree.map(jax.numpy.copy, carry)
