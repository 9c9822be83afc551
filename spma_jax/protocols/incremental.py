"""The class-incremental protocol: tasks of disjoint classes, with no old image kept."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from spma_jax.config.incremental import IncrementalSettings
from spma_jax.data.arrays import fingerprint
from spma_jax.data.dataset import Dataset
from spma_jax.data.sources import read_images
from spma_jax.errors import DivergedError
from spma_jax.methods.hooked import with_head
from spma_jax.methods.new_classes import network_only
from spma_jax.methods.own import OwnMethod
from spma_jax.methods.strategies import build_strategy
from spma_jax.methods.strategy import Strategy
from spma_jax.protocols import diagnostics, shared_networks
from spma_jax.protocols import kept as kept_models
from spma_jax.protocols.incremental_data import TaskSequence, task_sizes
from spma_jax.protocols.incremental_diagnosis import Diagnosis
from spma_jax.protocols.incremental_phases import (
    Phase,
    check_rotation,
    check_stages,
    concluded,
    later_phases,
    train_later_task,
)
from spma_jax.protocols.incremental_scores import score_rows, summarise, task_accuracies
from spma_jax.training import checkpoints
from spma_jax.training.devices import Devices
from spma_jax.training.loop import Trained, Trainer
from spma_jax.training.procedure import Learner, Task

_AFTER_THE_FIRST_TASK = ("learning_rate", "transport.", "classifier.")


class IncrementalProtocol:
    """Creating one checks the settings and reads the data, but writes nothing."""

    def __init__(
        self,
        settings: IncrementalSettings,
        devices: Devices,
        pretrained: Any,
        own: dict[str, OwnMethod],
    ) -> None:
        batch_sizes = {name: settings.of(name).batch_size for name in settings.methods}
        for batch_size in batch_sizes.values():
            devices.require_shareable("batch_size", batch_size)
        self._domain = domain = read_images(settings.data, settings.model.stem)
        self.digests = {"data.source": fingerprint(domain)}
        self.class_names, self.input_shape = domain.class_names, domain.input_shape
        shape = domain.input_shape
        self._settings, self._pretrained = settings, pretrained
        classes = sum(task_sizes(settings, len(domain.class_names)))
        self._strategies = {
            name: build_strategy(name, settings, shape, classes, own.get(name))
            for name in settings.methods
        }
        for name, strategy in self._strategies.items():
            if strategy.first.rotation:
                check_rotation(batch_sizes[name], devices, shape)
            check_stages(name, strategy, devices)

    def steps(self, seed: int, methods: Sequence[str]) -> int:
        phases = {
            phase.name: phase.task.steps
            for run in self._runs(seed, methods)
            for index in range(self._settings.num_tasks)
            for phase in run.phases(index)
            if not run.sharing.follows
        }
        return sum(phases.values())

    def run(self, trainer: Trainer, seed: int, methods: Sequence[str]) -> Iterator[dict[str, Any]]:
        """Yields each method's entry for results.json as it finishes."""
        firsts: dict[str, Trained] = {}
        for run in self._runs(seed, methods):
            (phase,) = run.phases(0)
            if phase.name not in firsts:
                firsts[phase.name] = phase.fit(trainer, None)
            kept, history = run.learn(trainer, firsts[phase.name])
            names = np.array(self.class_names)[run.sequence.order]
            tasks = [names[run.sequence.task_of_class == t].tolist() for t in range(len(history))]
            order = {"class_order": run.sequence.order.tolist(), "tasks": tasks}
            stored = sum(a.nbytes for a in jax.tree.leaves(run.strategy.learned_memory(kept)))
            cost = {} if run.strategy.revisits_old_tasks else {"stored_bytes": stored}
            yield {"method": run.name, **summarise(history), **order, **cost}
        checkpoints.delete(shared_networks.folder(trainer, seed))

    def _runs(self, seed: int, methods: Sequence[str]) -> list["_Run"]:
        def run(name: str) -> _Run:
            settings = self._settings.of(name)
            sequence = TaskSequence(settings, self._domain, seed, self._pretrained)
            mark = self._settings.mark(name, _AFTER_THE_FIRST_TASK)
            training, strategy = trainings[name], self._strategies[name]
            alike = [other for other in methods if training and trainings[other] == training]
            sharing = _Sharing(training, follows=name in alike[1:], leads=name in alike[:-1])
            return _Run(settings, seed, name, strategy, sequence, mark, sharing)

        trainings = {name: self._shared_training(name) for name in methods}
        return list(map(run, methods))

    def _shared_training(self, name: str) -> str:
        """Equal for methods that train every task alike, and empty for one that trains alone."""
        training = self._strategies[name].shared_training
        return training and training + self._settings.mark(name, ("transport.", "classifier."))


class _Sharing(NamedTuple):
    training: str
    follows: bool  # An earlier method of this launch trains the same networks.
    leads: bool  # A later one needs them.


@dataclass(frozen=True)
class _Run:
    """One method on one seed's tasks."""

    settings: IncrementalSettings
    seed: int
    name: str
    strategy: Strategy
    sequence: TaskSequence
    first_mark: str
    sharing: _Sharing

    def phases(self, index: int) -> list[Phase]:
        task, first = self._task(index), self.strategy.first
        if index == 0:
            # The name holds all that can differ between methods, so equal first tasks share it.
            name = f"seed{self.seed}/first/holdout{self._holdout}"
            name += "-rotation" * first.rotation + "-anti_collapse" * bool(first.anti_collapse)
            if not first.network.projects:
                name += f"-{first.head.kind}{first.head.temperature}"
            batch_size = task.batch_size // first.turns
            return [Phase(name + self.first_mark, first, replace(task, batch_size=batch_size))]
        return later_phases(self.strategy, self._folder(index), task)

    def learn(self, trainer: Trainer, first: Trained) -> tuple[Learner, list[dict[str, Any]]]:
        """Learns the tasks that remain. Returns what is kept, and the record of every task."""
        folder = kept_models.folder(trainer.workdir, "incremental", self.seed, self.name)
        test = self.sequence.test_data()
        if saved := checkpoints.latest(folder):
            kept = saved.as_tree(network_only(first.learner, self.strategy.blank_memory()))
            history = saved.notes["history"]
            trainer.progress.say(f"seed{self.seed}/{self.name}: resuming after task {saved.step}")
        else:
            kept, seconds = concluded(self.strategy, first, None, self._task(0).on_device())
            history = [self._record(0, kept, kept, test, seconds)]
            _keep(trainer, folder, kept, history)

        for index in range(1, self.settings.num_tasks):
            if index < len(history):
                self._pass_over(trainer, index)
            else:
                before, task = kept, self._task(index).on_device()
                trained = self._train(trainer, index, task, before)
                kept, seconds = concluded(self.strategy, trained, before, task)
                history.append(self._record(index, before, kept, test, seconds))
                _keep(trainer, folder, kept, history)
            if index < self.settings.num_tasks - 1:
                checkpoints.delete(trainer.checkpoint_folder(self._folder(index)))
        return kept, history

    def _train(self, trainer: Trainer, index: int, task: Task, before: Learner) -> Trained:
        name = self._folder(index)
        if not self.sharing.training:
            return train_later_task(trainer, self.strategy, name, task, before)
        root, start = shared_networks.folder(trainer, self.seed), with_head(before)
        shared = shared_networks.SharedNetwork.of(root, self.sharing.training, index, start)
        if trained := shared.load(trainer, name, like=start):
            self._pass_over(trainer, index)
            return trained
        trained = train_later_task(trainer, self.strategy, name, task, before)
        if self.sharing.leads:
            with trainer.interrupts.deferred():
                shared.save(name, trained)
        return trained

    def _pass_over(self, trainer: Trainer, index: int) -> None:
        """Takes a task that needs no training out of the steps to do. A follower's are not in."""
        if not self.sharing.follows:
            trainer.progress.start_phase("", sum(p.task.steps for p in self.phases(index)))

    def _record(
        self, index: int, before: Learner, kept: Learner, test: Dataset, seconds: float
    ) -> dict[str, Any]:
        task_of_class, labels = self.sequence.task_of_class, np.asarray(test.labels)
        rows = np.flatnonzero(task_of_class[labels] <= index)
        scores = score_rows(self.strategy, kept, test, rows)
        if not np.isfinite(scores[:, task_of_class <= index]).all():
            raise DivergedError(f"{self._folder(index)} has non-finite scores")
        found: dict[str, Any] = {}
        if self.settings.diagnostics:
            found = Diagnosis(self.strategy, self.sequence, self._holdout).of(index, before, kept)
            if index:
                found |= diagnostics.old_against_new(scores, labels[rows], task_of_class == index)
        accuracies = task_accuracies(scores, labels[rows], task_of_class)
        return {**accuracies, "diagnostics": found, "seconds": seconds}

    def _task(self, index: int) -> Task:
        return self.sequence.task(index, self._holdout, self.strategy.revisits_old_tasks)

    def _folder(self, index: int) -> str:
        return f"seed{self.seed}/{self.name}/task{index + 1}"

    @property
    def _holdout(self) -> float:
        return self.settings.preset(self.name).holdout


def _keep(trainer: Trainer, folder: Path, kept: Learner, history: list[dict[str, Any]]) -> None:
    with trainer.interrupts.deferred():
        checkpoints.save(folder, len(history), kept, notes={"history": history})
