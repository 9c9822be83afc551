"""The class-incremental protocol: each method learns one seed's tasks in turn."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from spma_jax.data.arrays import Domain, fingerprint
from spma_jax.data.sources import read_images
from spma_jax.experiment.incremental import evaluation
from spma_jax.experiment.incremental.shared_networks import SharedNetworks
from spma_jax.experiment.incremental.tasks import (
    TaskSequence,
    class_order,
    require_test_images,
    task_sizes,
)
from spma_jax.experiment.plan import MethodPlan, Plan
from spma_jax.incremental.run import Run, build_strategy, model_folder
from spma_jax.incremental.strategy import Strategy, train_phases
from spma_jax.incremental.task_training import TURNS
from spma_jax.model.cross_validation import can_cross_validate, folds_of
from spma_jax.settings.incremental import IncrementalSettings
from spma_jax.storage import checkpoints
from spma_jax.system.errors import UsageError
from spma_jax.training.devices import Devices
from spma_jax.training.loop import Trained, Trainer

__all__ = ["Experiment", "model_folder", "predictor", "read_data", "training"]


def read_data(settings: IncrementalSettings) -> tuple[Domain, dict[str, str]]:
    domain = read_images(settings.data, settings.model.stem)
    return domain, {"data.source": fingerprint(domain)}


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
            strategy.check_memory(name)
        for seed in plan.runs:
            require_test_images(plan.settings, plan.data, seed)

    def steps(self, seed: int, methods: Sequence[str]) -> int:
        # Counting needs only the labels, and so neither copies images nor computes features.
        data = self._data
        train, test = (
            replace(split, inputs=np.empty((len(split.labels), 0)))
            for split in (data.train, data.test)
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
        orders = [class_order(settings, data.class_names, seed) for seed in settings.seeds]

        def count(labels: np.ndarray) -> int | str:
            counts = {int(np.isin(labels, order[: self._classes]).sum()) for order in orders}
            return min(counts) if len(counts) == 1 else f"{min(counts)} to {max(counts)}"

        uses_folds = [
            data.is_reserve and self._cross_validates(m) for m in self._plan.methods.values()
        ]
        scored_on = [] if all(uses_folds) else [[count(data.test.labels), data.test_origin]]
        if any(uses_folds):
            whole = self._data.rejoined()
            folds = folds_of(whole.train.labels, np.asarray(whole.train.digests))
            scored_on.append([count(whole.train.labels[folds >= 0]), "cross-validated"])
            data = whole if all(uses_folds) else data
        return data.describe() | {"scored_on": scored_on, "learned": self._classes}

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
            yield evaluation.summarise(history) | order | cost | run.example_counts()
        checkpoints.delete(run.sharing.folder(trainer))

    def _runs(
        self, seed: int, methods: Sequence[str], given: Domain | None = None
    ) -> Iterator[Run]:
        plans = [self._plan.methods[name] for name in methods]
        for plan, sharing in zip(plans, SharedNetworks.among(plans, seed), strict=True):
            data = given or (self._features if plan.settings.stores_features else self._data)
            if data.is_reserve and self._cross_validates(plan):
                data = replace(data.rejoined(), test_origin="cross-validated")
            sequence = TaskSequence(plan, data, seed, _starting_weights(self._plan, plan))
            yield Run(plan, seed, self._strategies[plan.name], sequence, sharing)

    def _cross_validates(self, method: MethodPlan) -> bool:
        return can_cross_validate(method, self._plan.stored_shape(method))

    @functools.cached_property
    def _data(self) -> Domain:
        data = self._plan.data
        test = data.test.digested() if data.is_reserve else data.test
        return replace(data, train=data.train.digested(), test=test)

    @functools.cached_property
    def _features(self) -> Domain:
        """The data as the frozen backbone's features, without the classes that no seed learns."""
        settings, data, extractor = self._plan.settings, self._data, self._plan.extractor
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


def _check_rotation(batch_size: int, devices: Devices, shape: tuple[int, ...]) -> None:
    if shape[0] != shape[1]:
        raise UsageError(f"rotation needs square images, but these are {shape[0]}x{shape[1]}")
    if batch_size % (TURNS * devices.size):
        raise UsageError(
            f"batch_size is {batch_size}, but with rotation it must be a multiple of "
            f"{TURNS * devices.size}: {TURNS} turns of each image on each device"
        )
