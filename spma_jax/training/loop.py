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
from spma_jax.training import checkpoints
from spma_jax.training.interrupts import Interrupts
from spma_jax.training.logs import TermLog
from spma_jax.training.method import Learner, Method, Task
from spma_jax.training.progress import Progress
from spma_jax.training.step import Carry, Devices, Epoch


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

    def fit(self, phase: str, method: Method, previous: Any, task: Task) -> Trained:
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

        log = TermLog(self.workdir / "logs" / phase, step, task.steps, self.log_every)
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
    method: Method
    task: Task
    log: TermLog
    step: int
    earlier_seconds: float

    def __post_init__(self) -> None:
        self.saved_step, self.saved_at = self.step, time.monotonic()
        self.began_at = self.saved_at - self.earlier_seconds

    def run(self, state: State) -> Trained:
        task = self.task
        data = self.trainer.devices.place(task.train)
        while self.step < task.steps:
            epoch, position = divmod(self.step, task.steps_per_epoch)
            if position == 0:
                state = state._replace(learner=self.method.start_epoch(state.learner, task, epoch))
            state = self._finish_epoch(state, epoch, data)
        self.log.flush()
        state = state._replace(learner=self.method.end_task(state.learner, task))
        self._save(state)
        return Trained(state.learner, self.saved_at - self.began_at)

    def _finish_epoch(self, state: State, epoch: int, data: Any) -> State:
        trainer, task, learner = self.trainer, self.task, state.learner
        train_step = trainer.devices.compile(self.method)
        first_step = epoch * task.steps_per_epoch
        batches = epoch_batches(task, epoch)
        plan = Epoch(learner.memory, batches, np.int32(epoch), np.int32(first_step), task.seed)
        plan = trainer.devices.place(plan)
        # The step consumes its carry, whose arrays the memory or the caller may still hold.
        carry = _copy(
            Carry(learner.params, learner.batch_stats, state.optimizer, np.int32(self.step))
        )
        carry = trainer.devices.place(carry)

        def current_state() -> State:
            params, batch_stats, optimizer, _ = trainer.devices.single_copy(carry)
            return State(Learner(params, batch_stats, learner.memory), optimizer)

        while self.step < first_step + task.steps_per_epoch:
            carry, terms = train_step(carry, plan, data)
            self.step += 1
            self.log.add(self.step, epoch + 1, terms)
            trainer.progress.advance(ends_phase=self.step == task.steps)
            overdue = time.monotonic() - self.saved_at >= trainer.checkpoint_seconds
            # The last step is saved after `end_task`, and so marks the phase as finished.
            if (overdue or trainer.interrupts.requested) and self.step < task.steps:
                self._save(current_state())
                trainer.interrupts.check()
        return current_state()

    def _save(self, state: State) -> None:
        self.log.flush()
        state = jax.device_get(state)
        for path, array in jax.tree.leaves_with_path(state.learner.variables):
            if not np.isfinite(array).all():
                name = jax.tree_util.keystr(path, simple=True, separator=".")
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
def _fresh_optimizer(method: Method, params: Any) -> optax.OptState:
    return method.optimizer().init(params)


@jax.jit
def _copy(carry: Carry) -> Carry:
    return jax.tree.map(jax.numpy.copy, carry)
