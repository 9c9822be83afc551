"""What an update teaches, by the protocols' own code."""

from typing import Any, cast

import jax
import numpy as np

from spma_jax.config.incremental import IncrementalSettings
from spma_jax.config.shift import ShiftSettings
from spma_jax.data.arrays import Domain
from spma_jax.data.dataset import Dataset, View
from spma_jax.deploy.model import Loaded
from spma_jax.errors import UsageError
from spma_jax.methods.hooked import Hooked
from spma_jax.methods.strategies import build_strategy
from spma_jax.methods.strategy import Strategy
from spma_jax.protocols.incremental_phases import (
    check_stages,
    concluded,
    later_phases,
    train_later_task,
)
from spma_jax.protocols.shift_data import Splits
from spma_jax.protocols.shift_lineage import Lineage, build_teacher, check_students
from spma_jax.training.devices import Devices
from spma_jax.training.loop import Trainer
from spma_jax.training.procedure import Learner, Task, derive_seed


class NewClasses:
    """One more task. Known classes keep their places, and Gaussians take in any new images."""

    def __init__(
        self,
        model: Loaded,
        settings: IncrementalSettings,
        domain: Domain,
        source: str,
        devices: Devices,
    ) -> None:
        devices.require_shareable("batch_size", settings.batch_size)
        known, shape = model.file.class_names, model.file.input_shape
        self.class_names = (*known, *(name for name in domain.class_names if name not in known))
        self.domain = domain.matched_to(self.class_names, source, "the model")
        (method,), count = settings.methods, len(self.class_names)
        own = model.require_own(method).get(method)
        self._strategy = build_strategy(method, settings, shape, count, own)
        check_stages(method, self._strategy, devices)
        blank, memory = self._strategy.blank_memory(), model.learner.memory
        if _layout(self._strategy, blank) != _layout(cast(Strategy, model.owner), memory):
            raise UsageError(f"{method} cannot go on from what {model.file.method} has kept")
        _check_known_classes(self._strategy, method, known, domain.class_names)
        self._kept = model.learner.replace(memory=jax.tree.map(_padded_like, memory, blank))
        self._folder = f"update/{method}"
        self._task = Task(
            Dataset.of(self.domain.train, View.for_training(settings.data, shape)).on_device(),
            np.arange(len(domain.train.labels)),
            settings.epochs,
            settings.batch_size,
            derive_seed(settings.seeds[0], f"update {len(known)}"),
            drop_last=True,
        )
        phases = later_phases(self._strategy, self._folder, self._task)
        self.steps = sum(phase.task.steps for phase in phases)

    def learn(self, trainer: Trainer) -> Learner:
        trained = train_later_task(trainer, self._strategy, self._folder, self._task, self._kept)
        return concluded(self._strategy, trained, self._kept, self._task).learner


def _layout(strategy: Strategy, memory: Any) -> Any:
    """What must stay the same for one strategy to read what another has kept."""
    head = (strategy.reader.head, strategy.reader.turns) if isinstance(strategy, Hooked) else None
    return jax.tree.structure(memory), head


def _check_known_classes(
    strategy: Strategy, method: str, known: tuple[str, ...], given: tuple[str, ...]
) -> None:
    if strategy.revisits_old_tasks:
        if missing := [name for name in known if name not in given]:
            raise UsageError(f"{method} trains on every class, but --data lacks {missing[:10]}")
    elif isinstance(strategy, Hooked) and (again := sorted({*known} & {*given})):
        raise UsageError(f"{method} learns only new classes, but the model knows {again[:10]}")


def _padded_like(array: np.ndarray, larger: Any) -> np.ndarray:
    padded = np.zeros_like(larger, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


class NewDomain:
    """One more shift, as if it had been last in `data.new_sources`."""

    def __init__(
        self, model: Loaded, settings: ShiftSettings, domain: Domain, source: str, devices: Devices
    ) -> None:
        if not model.file.anchor_count:
            raise UsageError("the model was exported without its anchors, which an update needs")
        (self._method,), (seed,) = settings.methods, settings.seeds
        own = model.require_own(self._method)
        check_students(settings, devices, own)
        self.class_names, self._kept = model.file.class_names, model.learner
        self.domain = domain.matched_to(self.class_names, source, "the model")
        teacher = build_teacher(settings, model.file.input_shape, len(self.class_names))
        self._lineage = Lineage(settings, teacher, seed, own)
        number = int(self._kept.memory.domains.max()) + 1
        self._task = self._lineage.task(Splits.of(self.domain, settings).train, number)
        self.steps = self._task.steps

    def learn(self, trainer: Trainer) -> Learner:
        lineage, method, kept = self._lineage, self._method, self._kept
        anchors = lineage.anchors(trainer, "update/anchors", kept)
        return lineage.adapt(trainer, f"update/{method}", method, kept, anchors, self._task).learner
