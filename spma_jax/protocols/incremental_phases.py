"""The passes through the loop that learn one task."""

import time
from dataclasses import replace
from typing import NamedTuple

import jax

from spma_jax.config.settings import preset_field
from spma_jax.errors import UsageError
from spma_jax.methods.new_classes import TURNS
from spma_jax.methods.strategy import Strategy
from spma_jax.training.devices import Devices
from spma_jax.training.loop import Trained, Trainer
from spma_jax.training.procedure import Learner, Procedure, Task, derive_seed


class Phase(NamedTuple):
    name: str
    method: Procedure
    task: Task

    def fit(self, trainer: Trainer, previous: Learner | None) -> Trained:
        return trainer.fit(self.name, self.method, jax.device_put(previous), self.task.on_device())


def later_phases(strategy: Strategy, folder: str, task: Task) -> list[Phase]:
    return [
        Phase(
            f"{folder}/{stage.name}",
            stage.method,
            replace(
                task,
                epochs=stage.epochs,
                batch_size=stage.batch_size,
                seed=derive_seed(int(task.seed), stage.name),
            ),
        )
        for stage in strategy.later
    ]


def train_later_task(
    trainer: Trainer, strategy: Strategy, folder: str, task: Task, kept: Learner
) -> Trained:
    """The learner of the task's last stage, from what was kept before the task."""
    learner, seconds = kept, 0.0
    for phase in later_phases(strategy, folder, task):
        learner, spent = phase.fit(trainer, learner)
        seconds += spent
    return Trained(learner, seconds)


def concluded(strategy: Strategy, trained: Trained, kept: Learner | None, task: Task) -> Trained:
    started = time.monotonic()
    kept = jax.device_get(strategy.conclude(trained.learner, kept, task))
    return Trained(kept, trained.seconds + time.monotonic() - started)


def check_stages(name: str, strategy: Strategy, devices: Devices) -> None:
    for stage in strategy.later:
        if not stage.batch_size or stage.batch_size % devices.size:
            raise UsageError(
                f"batch_size and presets.{preset_field(name)}.batch_share give {name} batches of "
                f"{stage.batch_size} images, which {devices.size} device(s) cannot share"
            )


def check_rotation(batch_size: int, devices: Devices, shape: tuple[int, ...]) -> None:
    if shape[0] != shape[1]:
        raise UsageError(f"rotation needs square images, but these are {shape[0]}x{shape[1]}")
    if batch_size % (TURNS * devices.size):
        raise UsageError(
            f"batch_size is {batch_size}, but with rotation it must be a multiple of "
            f"{TURNS * devices.size}: {TURNS} turns of each image on each device"
        )
