"""One method's run through one seed's tasks: it trains, scores and saves each in turn."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from spma_jax.data.dataset import Dataset
from spma_jax.experiment.incremental import diagnostics, evaluation
from spma_jax.experiment.incremental.shared_networks import SharedNetworks
from spma_jax.experiment.incremental.tasks import TaskSequence
from spma_jax.experiment.plan import MethodPlan
from spma_jax.incremental.hooked_training import with_head
from spma_jax.incremental.hooks import Hooked
from spma_jax.incremental.strategy import Strategy, train_phases
from spma_jax.incremental.task_training import TaskTraining, network_only
from spma_jax.model.calibration import Calibration, as_json, joined
from spma_jax.model.cross_validation import Scored, can_cross_validate, cross_validated
from spma_jax.storage import checkpoints
from spma_jax.system.errors import DivergedError, UsageError
from spma_jax.training.inference import guesses, require_several_classes
from spma_jax.training.loop import Phase, Trained, Trainer
from spma_jax.training.procedure import Learner, Task

_UNREAD_BY_THE_FIRST_TASK = (
    "learning_rate",
    "transport.",
    "classifier.",
    "memory.",
    "softmax_over",
)


def build_strategy(plan: MethodPlan, shape: tuple[int, ...], num_classes: int) -> Strategy:
    """For stored inputs of that shape. GATF's family has a strategy of its own."""
    if plan.preset.counters_drift and plan.settings.model.trainable == "none":
        raise UsageError(
            f"{plan.name} counters the drift of the features, but with model.trainable=none they "
            "never move. Use lda or ranpac, or let the backbone train."
        )
    if plan.method is None:
        return plan.preset.strategy(plan, shape, num_classes)
    return Hooked.build(plan, shape, num_classes)


def model_folder(workdir: Path, seed: int, method: str) -> Path:
    return workdir / "checkpoints" / f"seed{seed}" / method / "kept"


def first_task_folder(plan: MethodPlan, first: TaskTraining) -> str:
    """Methods share a first task if they agree on all that it reads, which this name spells out."""
    parts = {
        f"holdout{plan.preset.holdout}": True,
        f"or{plan.preset.holdout_examples}": plan.preset.holdout_examples
        and not plan.preset.holdout,
        "untrained": not first.epochs,
        "fresh_norm": plan.preset.resets_last_norm,
        f"adam{first.optimizer_settings.learning_rate}": first.optimizer_settings.adam,
        "rotation": first.rotation,
        "anti_collapse": first.anti_collapse,
        f"{first.head.kind}{first.head.temperature}": not first.network.projects,
    }
    name = "-".join(part for part, applies in parts.items() if applies)
    return f"first/{name}{plan.folder_suffix(_UNREAD_BY_THE_FIRST_TASK)}"


@dataclass(frozen=True)
class Run:
    """One method on one seed's tasks, which count from 0."""

    plan: MethodPlan
    seed: int
    strategy: Strategy
    sequence: TaskSequence
    sharing: SharedNetworks

    def phases(self, index: int) -> list[Phase]:
        first, task = self.strategy.first, self._task(index)
        if index:
            return self.strategy.later_phases(self._folder(index), self._title(index), task)
        folder = f"seed{self.seed}/{first_task_folder(self.plan, first)}"
        title = f"seed {self.seed}, task 1 of {self.plan.settings.num_tasks}"
        return [Phase(folder, title, first, first.scheduled(task))]

    def learn(self, trainer: Trainer, first: Trained) -> tuple[Learner, list[dict[str, Any]]]:
        """Learns the tasks that remain. Returns the model, and the record of every task."""
        name, test = self.plan.name, self.sequence.test_data()
        folder = model_folder(trainer.workdir, self.seed, name)
        model: Any = None
        history: list[dict[str, Any]] = []
        if saved := checkpoints.latest_intact(folder):
            model = saved.as_tree(network_only(first.learner, self.strategy.blank_memory()))
            history = saved.notes["history"]
            trainer.progress.say(f"seed {self.seed}, {name}: resuming after task {saved.step}")
        settings, num_tasks = self.plan.settings, self.plan.settings.num_tasks
        folded = self._cross_validated(first.learner) if len(history) < num_tasks else {}
        for index in range(num_tasks):
            if index >= len(history):
                before, trained = model, self._train(trainer, index, model) if index else first
                model, seconds = self.strategy.finish(trained, before, self._task(index))
                record = self._record(index, before, model, test, folded.get(index))
                history.append(record | {"seconds": seconds})
                is_last, notes = index == num_tasks - 1, dict[str, Any]()
                if settings.calibrate and (is_last or settings.keep_tasks):
                    by_folds = folded[index].calibration if index in folded else None
                    held_out = self._held_out(index, model, test)
                    notes["calibration"] = as_json(joined(by_folds, held_out))
                with trainer.interrupts.deferred():
                    if settings.keep_tasks and not is_last:
                        self._keep(checkpoints.task_folder(folder, index + 1), index, model, notes)
                    learned = self.sequence.learned(index) if is_last else None
                    notes["history"] = history
                    checkpoints.save(folder, len(history), model, notes=notes, learned=learned)
            elif index:
                self._skip(trainer, index)
            if 0 < index < num_tasks - 1:
                checkpoints.delete(trainer.checkpoint_folder(self._folder(index)))
        return model, history

    def example_counts(self) -> dict[str, int]:
        """How many examples the run learns, and how many it keeps back to score or calibrate."""
        sequence, tasks = self.sequence, range(self.plan.settings.num_tasks)
        held_out = sum(len(sequence.held_out(index)) for index in tasks)
        if sequence.test_origin == "held-out":
            held_out += len(sequence.test_data().labels)
        learned = len(sequence.learned(tasks[-1]).labels)
        return {"learned_examples": learned, "held_out_examples": held_out}

    def _cross_validated(self, network: Learner) -> dict[int, Scored]:
        """The left-out examples after each task that needs them, for its score or calibration."""
        settings, sequence = self.plan.settings, self.sequence
        is_scored, every = sequence.test_origin == "cross-validated", range(settings.num_tasks)
        if not (is_scored or settings.calibrate):
            return {}
        if not can_cross_validate(self.plan, sequence.input_shape):
            return {}
        tasks = [(self._task(index), sequence.folds(index)) for index in every]
        wanted = every if is_scored or settings.keep_tasks else every[-1:]
        return cross_validated(self.strategy, network, None, tasks, wanted)

    def _held_out(self, index: int, model: Learner, test: Dataset) -> Calibration | None:
        """The scores of training images that were never learned from. No real test set is used."""
        if self.sequence.test_origin == "held-out":
            rows = np.flatnonzero(self.sequence.task_of_class[np.asarray(test.labels)] <= index)
            return Calibration.measured(self.strategy, model, test, rows)
        parts = []
        for number in range(index + 1):
            if len(rows := self.sequence.held_out(number)):
                data = self.sequence.task(number).train.unaugmented().on_device()
                parts.append(Calibration.measured(self.strategy, model, data, rows))
        return joined(*parts)

    def _keep(self, folder: Path, index: int, model: Learner, notes: dict[str, Any]) -> None:
        """Saves the model with the classes so far, and no places for those to come."""
        classes = int(np.sum(self.sequence.task_of_class <= index))
        blank = build_strategy(self.plan, self.sequence.input_shape, classes).blank_memory()
        memory = jax.tree.map(
            lambda a, like: a[(*map(slice, like.shape), ...)], model.memory, blank
        )
        model, notes = model.replace(memory=memory), notes | {"classes": classes}
        checkpoints.save(folder, 0, model, notes=notes, learned=self.sequence.learned(index))

    def _train(self, trainer: Trainer, index: int, before: Learner) -> Trained:
        if not self.sharing.key:
            return train_phases(trainer, self.phases(index), before)
        folder, start = self._folder(index), with_head(before)
        place = self.sharing.place(trainer, index, start)
        if trained := self.sharing.load(trainer, place, folder, like=start):
            self._skip(trainer, index)
            return trained
        trained = train_phases(trainer, self.phases(index), before)
        self.sharing.save(trainer, place, folder, trained)
        return trained

    def _skip(self, trainer: Trainer, index: int) -> None:
        """Takes a task that needs no training out of the steps to do, if it was counted there."""
        if not self.sharing.follows:
            trainer.progress.skip(sum(phase.task.steps for phase in self.phases(index)))

    def _record(
        self, index: int, before: Any, model: Learner, test: Dataset, folded: Scored | None
    ) -> dict[str, Any]:
        settings, task_of_class = self.plan.settings, self.sequence.task_of_class
        rows = np.flatnonzero(task_of_class[np.asarray(test.labels)] <= index)
        if self.sequence.test_origin == "cross-validated":
            assert folded is not None
            guessed, labels, _ = folded
            finite = guesses(self.strategy, model, self._task(index).train, np.arange(1))[1]
        else:
            labels = np.asarray(test.labels)[rows]
            guessed, finite = guesses(self.strategy, model, test, rows)
        if finite.min() < np.sum(task_of_class <= index):
            raise DivergedError(f"{self._title(index)} has non-finite scores")
        if index == settings.num_tasks - 1:
            require_several_classes(guessed, labels, f"seed {self.seed}, {self.plan.name}")
        found: dict[str, Any] = {}
        if settings.diagnostics:
            found |= evaluation.diagnose(self.strategy, self.sequence, index, before, model)
            if index and len(rows):
                margins = evaluation.margins(self.strategy, model, test, rows, len(task_of_class))
                is_new = task_of_class == index
                found |= diagnostics.old_against_new(guessed, margins, labels, is_new)
        return evaluation.task_accuracies(guessed, labels, task_of_class) | {"diagnostics": found}

    def _task(self, index: int) -> Task:
        return self.sequence.task(index, self.plan.preset.revisits_old_tasks)

    def _folder(self, index: int) -> str:
        return f"seed{self.seed}/{self.plan.name}/task{index + 1}"

    def _title(self, index: int) -> str:
        count = self.plan.settings.num_tasks
        return f"seed {self.seed}, {self.plan.name}, task {index + 1} of {count}"
