"""The training loop. It trains any method on a task, and resumes where it was stopped."""

import contextlib
import functools
import itertools
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from spma_jax.experiment.listeners import Callback
from spma_jax.networks.frozen import frozen_in, with_frozen, without_frozen
from spma_jax.storage import checkpoints
from spma_jax.storage.logs import TermLog
from spma_jax.system import hosts
from spma_jax.system.cpu_tuning import one_blas_thread, return_freed_memory
from spma_jax.system.errors import DivergedError
from spma_jax.system.interrupts import Interrupts
from spma_jax.training.devices import Devices
from spma_jax.training.dispatch import Throttle, dispatch_length, dispatches
from spma_jax.training.feed import Feed
from spma_jax.training.procedure import Learner, Procedure, Task
from spma_jax.training.programs import jitted
from spma_jax.training.progress import Progress
from spma_jax.training.step import Carry, compiled_steps

# Hosts must agree on when to save, and asking the others stalls the devices.
_STEPS_BETWEEN_POLLS = 16


class State(NamedTuple):
    """The contents of a checkpoint."""

    learner: Learner
    optimizer: optax.OptState


class Phase(NamedTuple):
    """One pass through the loop, such as a teacher's training, or one method's on one task."""

    folder: str  # of its checkpoints and logs, such as seed7/teacher
    title: str  # as messages name it
    procedure: Procedure
    task: Task


class Trained(NamedTuple):
    learner: Learner
    seconds: float  # over all launches, compilation included


@dataclass(frozen=True)
class Trainer:
    """Trains the phases of one launch, with a shared workdir, devices and progress bar."""

    workdir: Path
    devices: Devices
    progress: Progress
    interrupts: Interrupts
    checkpoint_seconds: float
    log_every: int
    steps_per_dispatch: int = 0  # 0 chooses by the device
    tell: Callback | None = None  # of each logged step

    def checkpoint_folder(self, phase: str) -> Path:
        return self.workdir / "checkpoints" / phase

    def log_folder(self, phase: str) -> Path:
        return self.workdir / "logs" / phase

    def fit(self, phase: Phase, previous: Any) -> Trained:
        """Trains a phase, resuming from its checkpoint. A finished phase is only loaded."""
        _, title, method, task = phase
        learner = method.start_task(previous, task)
        state = State(learner, jitted(_fresh_optimizer, method)(learner.params))
        step, seconds = 0, 0.0
        origin = checkpoints.origin_of(_params_in(previous))
        if saved := checkpoints.latest_intact(self.checkpoint_folder(phase.folder), origin):
            state, step, seconds = saved.as_tree(state), saved.step, saved.seconds
            position = f"resuming after step {step} of {task.steps}"
            self.progress.say(f"{title}: {position if step < task.steps else 'trained already'}")
        self.progress.start_phase(phase.folder, title)
        self.progress.skip(step)
        if step == task.steps:
            return Trained(state.learner, seconds)

        folder = self.log_folder(phase.folder) if hosts.is_leader() else None
        tell = self.tell and functools.partial(_tell_step, self.tell, phase.folder)
        log = hosts.on_all(lambda: TermLog(folder, step, task, self.log_every, tell))
        fitting = _Fitting(self, phase.folder, method, task, log, step, seconds, origin)
        with self.interrupts.deferred(), contextlib.closing(log), one_blas_thread():
            fitting.place(state)
            del learner, state, saved  # They would stay alive beside the step's own copy.
            try:
                return fitting.run()
            except DivergedError as error:
                last = fitting.saved_step
                outcome = f"Its checkpoint of step {last} is kept." if last else "It saved nothing."
                advice = f"{outcome} Try a lower learning rate."
                raise DivergedError(f"{title} diverged: {error}. {advice}") from None


@dataclass
class _Fitting:
    """The mutable state of one phase while it trains."""

    trainer: Trainer
    folder: str
    method: Procedure
    task: Task
    log: TermLog
    step: int
    earlier_seconds: float
    origin: str

    def __post_init__(self) -> None:
        self.first_step, self.throttle = self.step, Throttle()
        self.saved_step, self.saved_at = self.step, time.monotonic()
        self.began_at = self.saved_at - self.earlier_seconds

    def run(self) -> Trained:
        task, method = self.task, self.method
        feed = Feed(task.train, self.trainer.devices)
        return_freed_memory()
        while self.step < task.steps:
            epoch, position = divmod(self.step, task.steps_per_epoch)
            if position == 0 and method.acts_before(epoch, task):
                self._start_epoch(epoch)
            hooks = (e for e in range(epoch + 1, task.epochs) if method.acts_before(e, task))
            self._train_until(next(hooks, task.epochs) * task.steps_per_epoch, feed)
        self.log.flush()
        return_freed_memory()
        learner, optimizer = self._state()
        state = State(method.end_task(learner, task), optimizer)
        self._save(state)
        return Trained(state.learner, self.saved_at - self.began_at)

    def _start_epoch(self, epoch: int) -> None:
        self.log.flush()  # Checks for divergence, so that a hook never sees non-finite weights.
        learner, optimizer = self._state()
        self.place(State(self.method.start_epoch(learner, self.task, epoch), optimizer))

    def place(self, state: State) -> None:
        learner, place = state.learner, self.trainer.devices.place_state
        # Copied, since the step overwrites its carry, which the memory or caller may still hold.
        carry = Carry(learner.params, without_frozen(learner.batch_stats), state.optimizer)
        carry, self.memory = jax.device_put(carry, may_alias=False), learner.memory
        self.frozen = frozen_in(learner.batch_stats)
        for_steps = without_frozen(self.method.memory_for_steps(self.memory))
        self.carry, self.step_memory, self.step_frozen = place((carry, for_steps, self.frozen))

    def _state(self) -> State:
        carry = self.trainer.devices.single_copy(self.carry)
        batch_stats = with_frozen(carry.batch_stats, self.frozen)
        return State(Learner(carry.params, batch_stats, self.memory), carry.optimizer)

    def _train_until(self, stop: int, feed: Feed) -> None:
        trainer, task = self.trainer, self.task
        train_steps = compiled_steps(self.method, trainer.devices)
        length = dispatch_length(task, trainer.steps_per_dispatch)
        for_steps, for_feed = itertools.tee(dispatches(task, self.step, stop, length))
        batches = feed.batches(positions.batch[0] for positions in for_feed)
        for positions, data in zip(for_steps, batches, strict=True):
            placed = trainer.devices.place(positions)
            self.throttle.before_dispatch(self.carry)
            self.carry, terms = train_steps(
                self.carry, self.step_memory, placed, data, self.step_frozen
            )
            if self.step == self.first_step:
                # The memory freed by compilation and the first step is too fragmented to reuse.
                jax.block_until_ready(terms)
                return_freed_memory()
            steps = range(self.step + 1, min(self.step + length, stop) + 1)
            self.step = steps[-1]
            self.log.add(steps, terms)
            for step in steps:
                trainer.progress.advance(ends_phase=step == task.steps)
            # The last step is saved after `end_task`, and so marks the phase as finished.
            if self.step < task.steps and self._should_save(steps):
                self._save(self._state())
                # Now and then a step cannot reuse the last one's scratch space, which then stays.
                return_freed_memory()
                trainer.interrupts.check()

    def _should_save(self, steps: range) -> bool:
        trainer = self.trainer
        if trainer.devices.hosts > 1 and all(step % _STEPS_BETWEEN_POLLS for step in steps):
            return False
        overdue = time.monotonic() - self.saved_at >= trainer.checkpoint_seconds
        return hosts.any_of(overdue or trainer.interrupts.requested)

    def _save(self, state: State) -> None:
        self.log.save()
        state = jax.device_get(without_frozen(state))
        for path, array in jax.tree.leaves_with_path(state.learner.variables):
            if not np.isfinite(array).all():
                name = checkpoints.array_name(path)
                raise DivergedError(f"{name} is not finite after step {self.step}")
        folder = self.trainer.checkpoint_folder(self.folder)
        seconds, notes = time.monotonic() - self.began_at, {"origin": self.origin}
        checkpoints.save(folder, self.step, state, seconds, notes)
        self.saved_step, self.saved_at = self.step, time.monotonic()


def _tell_step(tell: Callback, phase: str, step: int, terms: dict[str, float]) -> None:
    tell({"kind": "step", "phase": phase, "step": step, "metrics": terms})


def _params_in(previous: Any) -> list[Any]:
    parts = jax.tree.leaves(previous, is_leaf=lambda part: isinstance(part, Learner))
    return [part.params for part in parts if isinstance(part, Learner)]


def _fresh_optimizer(method: Procedure, params: Any) -> optax.OptState:
    return method.optimizer().init(params)
