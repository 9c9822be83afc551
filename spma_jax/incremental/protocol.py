"""The class-incremental protocol: each method learns one seed's tasks in turn."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from spma_jax.config.incremental import IncrementalSettings
from spma_jax.data.arrays import Domain, Split, fingerprint
from spma_jax.data.dataset import Dataset
from spma_jax.data.sources import read_images
from spma_jax.errors import DivergedError, UsageError
from spma_jax.incremental import diagnostics, evaluation
from spma_jax.incremental.cross_validation import can_cross_validate, cross_validated
from spma_jax.incremental.hooked_training import with_head
from spma_jax.incremental.hooks import Hooked
from spma_jax.incremental.shared_networks import SharedNetworks
from spma_jax.incremental.strategy import Strategy, train_phases
from spma_jax.incremental.task_training import TURNS, TaskTraining, network_only
from spma_jax.incremental.tasks import TaskSequence, class_order, require_test_images, task_sizes
from spma_jax.plan import MethodPlan, Plan
from spma_jax.training import checkpoints
from spma_jax.training.calibration import Calibration, as_json, joined
from spma_jax.training.devices import Devices
from spma_jax.training.loop import Phase, Trained, Trainer
from spma_jax.training.procedure import Learner, Task

_UNREAD_BY_THE_FIRST_TASK = (
    "learning_rate",
    "transport.",
    "classifier.",
    "memory.",
    "softmax_over",
)


def read_data(settings: IncrementalSettings) -> tuple[Domain, dict[str, str]]:
    domain = read_images(settings.data, settings.model.stem)
    return domain, {"data.source": fingerprint(domain)}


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


def predictor(_: Any, plan: Callable[[], MethodPlan], shape: Any, classes: int) -> Strategy:
    return build_strategy(plan(), shape, classes)


def training(plan: MethodPlan, shape: tuple[int, ...], is_update: bool) -> Any:
    strategy = build_strategy(plan, shape, 2)
    phases = [strategy.first] * (not is_update)
    phases += strategy.later  # With one task, the model stores them for its updates.
    trained = [
        phase if phase.anti_collapse else replace(phase, anti_collapse_beta=1.0)
        for phase in phases
        if phase.epochs
    ]
    places = plan.preset._replay_size(plan.settings)
    return trained, strategy.network, getattr(strategy, "classifier", None), places


def model_folder(workdir: Path, seed: int, method: str) -> Path:
    return workdir / "checkpoints" / f"seed{seed}" / method / "kept"


def first_task_folder(plan: MethodPlan, first: TaskTraining) -> str:
    """Methods share a first task if they agree on all that it reads, which this name spells out."""
    parts = {
        f"holdout{plan.preset.holdout}": True,
        "untrained": not first.epochs,
        "fresh_norm": plan.preset.resets_last_norm,
        f"adam{first.optimizer_settings.learning_rate}": first.optimizer_settings.adam,
        "rotation": first.rotation,
        "anti_collapse": first.anti_collapse,
        f"{first.head.kind}{first.head.temperature}": not first.network.projects,
    }
    name = "-".join(part for part, applies in parts.items() if applies)
    return f"first/{name}{plan.folder_suffix(_UNREAD_BY_THE_FIRST_TASK)}"


class Experiment:
    """Creating one checks the plan against the devices, and writes nothing."""

    def __init__(self, plan: Plan, devices: Devices) -> None:
        self._plan, self._strategies = plan, {}
        self._classes = sum(task_sizes(plan.settings, len(plan.data.class_names)))
        for name, method in plan.methods.items():
            shape = plan.stored_shape(method)
            self._strategies[name] = strategy = build_strategy(method, shape, self._classes)
            if strategy.first.rotation:
                _check_rotation(strategy.first.batch_size, devices, shape)
            strategy.check_batches(name, devices)
        for seed in plan.runs:
            require_test_images(plan.settings, plan.data, seed)

    def steps(self, seed: int, methods: Sequence[str]) -> int:
        # Counting needs only the labels, and so neither copies images nor computes features.
        data = self._plan.data
        train, test = (
            Split(np.empty((len(s.labels), 0)), s.labels) for s in (data.train, data.test)
        )
        every = self._runs(seed, methods, replace(data, train=train, test=test))
        runs = [run for run in every if not run.sharing.follows]
        tasks = range(self._plan.settings.num_tasks)
        phases = {p.folder: p.task.steps for run in runs for t in tasks for p in run.phases(t)}
        return sum(phases.values())

    def compute_features(self) -> None:
        _ = self._features

    def describe(self) -> dict[str, Any]:
        """As `Domain.describe`, with only the test images of the classes that a run learns."""
        settings, data = self._plan.settings, self._plan.data
        orders = (class_order(settings, data.class_names, seed) for seed in settings.seeds)
        counts = [int(np.isin(data.test.labels, order[: self._classes]).sum()) for order in orders]
        count = counts[0] if len({*counts}) == 1 else f"{min(counts)} to {max(counts)}"
        return data.describe() | {
            "scored_on": [[count, data.test_origin]],
            "learned": self._classes,
        }

    def has_models(self, workdir: Path, seed: int, method: str) -> bool:
        """Whether a finished run can be exported. If not, `run` then rebuilds what is lost."""
        folder, last = model_folder(workdir, seed, method), self._plan.settings.num_tasks
        earlier = range(1, last) if self._plan.settings.keep_tasks else ()
        if any(checkpoints.is_lost(checkpoints.task_folder(folder, n)) for n in earlier):
            checkpoints.delete(folder)  # Only learning the tasks again passes through that model.
            return False
        saved = checkpoints.latest_intact(folder)
        return saved is not None and saved.step == last

    def run(self, trainer: Trainer, seed: int, methods: Sequence[str]) -> Iterator[dict[str, Any]]:
        """Yields each method's entry for results.json as it finishes."""
        firsts: dict[str, Trained] = {}
        for run in self._runs(seed, methods):
            (phase,) = run.phases(0)
            if phase.folder not in firsts:
                firsts[phase.folder] = train_phases(trainer, [phase], None)
            model, history = run.learn(trainer, firsts[phase.folder])
            names = np.array(self._plan.data.class_names)[run.sequence.order]
            tasks = [names[run.sequence.task_of_class == t].tolist() for t in range(len(history))]
            order = {"class_order": run.sequence.order.tolist(), "tasks": tasks}
            stored = sum(a.nbytes for a in jax.tree.leaves(run.strategy.learned_memory(model)))
            cost = {} if run.plan.preset.revisits_old_tasks else {"stored_bytes": stored}
            yield evaluation.summarise(history) | order | cost
        checkpoints.delete(run.sharing.folder(trainer))

    def _runs(
        self, seed: int, methods: Sequence[str], given: Domain | None = None
    ) -> Iterator["_Run"]:
        plans = [self._plan.methods[name] for name in methods]
        for plan, sharing in zip(plans, SharedNetworks.among(plans, seed), strict=True):
            data = given or (self._features if plan.settings.stores_features else self._plan.data)
            sequence = TaskSequence(plan, data, seed, _starting_weights(self._plan, plan))
            yield _Run(plan, seed, self._strategies[plan.name], sequence, sharing)

    @functools.cached_property
    def _features(self) -> Domain:
        """The data as the frozen backbone's features, without the classes that no seed learns."""
        settings, data, extractor = self._plan.settings, self._plan.data, self._plan.extractor
        orders = [class_order(settings, data.class_names, seed) for seed in self._plan.runs]
        used = np.array(orders)[:, : self._classes]
        splits = data.train, data.test
        train, test = (split.take(np.flatnonzero(np.isin(split.labels, used))) for split in splits)
        assert extractor is not None
        return extractor.domain(replace(data, train=train, test=test))


def _starting_weights(plan: Plan, method: MethodPlan) -> Any:
    weights, model = plan.starting_weights(method), method.settings.model
    is_trained_vit = model.pretrained and model.is_transformer and model.trainable == "all"
    if not (method.preset.resets_last_norm and is_trained_vit):
        return weights
    norm = {"scale": np.ones(model.width, np.float32), "bias": np.zeros(model.width, np.float32)}
    return {"params": weights["params"] | {"norm": norm}}


@dataclass(frozen=True)
class _Run:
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
        earlier: Calibration | None = None
        if saved := checkpoints.latest_intact(folder):
            earlier = Calibration.from_json(saved.notes.get("cross_validated"))
            model = saved.as_tree(network_only(first.learner, self.strategy.blank_memory()))
            history = saved.notes["history"]
            trainer.progress.say(f"seed {self.seed}, {name}: resuming after task {saved.step}")
        for index in range(num_tasks := self.plan.settings.num_tasks):
            if index >= len(history):
                before, trained = model, self._train(trainer, index, model) if index else first
                model, seconds = self.strategy.finish(trained, before, self._task(index))
                history.append(self._record(index, before, model, test) | {"seconds": seconds})
                task, settings = self._task(index), self.plan.settings
                if settings.calibrate and can_cross_validate(self.plan, task):
                    earlier = joined(
                        earlier, cross_validated(self.strategy, trained.learner, before, task)
                    )
                is_last, notes = index == num_tasks - 1, {"cross_validated": as_json(earlier)}
                if settings.calibrate and (is_last or settings.keep_tasks):
                    notes["calibration"] = as_json(
                        joined(earlier, self._held_out(index, model, test))
                    )
                with trainer.interrupts.deferred():
                    if settings.keep_tasks and not is_last:
                        self._keep(checkpoints.task_folder(folder, index + 1), index, model, notes)
                    checkpoints.save(
                        folder, len(history), model, notes=notes | {"history": history}
                    )
            elif index:
                self._skip(trainer, index)
            if 0 < index < num_tasks - 1:
                checkpoints.delete(trainer.checkpoint_folder(self._folder(index)))
        return model, history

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
        checkpoints.save(
            folder, 0, model.replace(memory=memory), notes=notes | {"classes": classes}
        )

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

    def _record(self, index: int, before: Any, model: Learner, test: Dataset) -> dict[str, Any]:
        task_of_class, labels = self.sequence.task_of_class, np.asarray(test.labels)
        rows = np.flatnonzero(task_of_class[labels] <= index)
        scores = evaluation.score_rows(self.strategy, model, test, rows)
        if not np.isfinite(scores[:, task_of_class <= index]).all():
            raise DivergedError(f"{self._title(index)} has non-finite scores")
        record = evaluation.task_accuracies(scores, labels[rows], task_of_class)
        found: dict[str, Any] = {}
        if self.plan.settings.diagnostics:
            found |= evaluation.diagnose(self.strategy, self.sequence, index, before, model)
            if index:
                found |= diagnostics.old_against_new(scores, labels[rows], task_of_class == index)
        return record | {"diagnostics": found}

    def _task(self, index: int) -> Task:
        return self.sequence.task(index, self.plan.preset.revisits_old_tasks)

    def _folder(self, index: int) -> str:
        return f"seed{self.seed}/{self.plan.name}/task{index + 1}"

    def _title(self, index: int) -> str:
        count = self.plan.settings.num_tasks
        return f"seed {self.seed}, {self.plan.name}, task {index + 1} of {count}"


def _check_rotation(batch_size: int, devices: Devices, shape: tuple[int, ...]) -> None:
    if shape[0] != shape[1]:
        raise UsageError(f"rotation needs square images, but these are {shape[0]}x{shape[1]}")
    if batch_size % (TURNS * devices.size):
        raise UsageError(
            f"batch_size is {batch_size}, but with rotation it must be a multiple of "
            f"{TURNS * devices.size}: {TURNS} turns of each image on each device"
        )
