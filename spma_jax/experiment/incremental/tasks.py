"""The incremental protocol's data: one seed's class order, cut into tasks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from spma_jax.data.arrays import Domain, Split, first_per_class, share_per_class
from spma_jax.data.dataset import Dataset, View
from spma_jax.data.groups import in_whole_groups
from spma_jax.data.learned import Learned
from spma_jax.experiment.plan import MethodPlan
from spma_jax.model.cross_validation import folds_of
from spma_jax.settings.incremental import IncrementalSettings
from spma_jax.system.errors import UsageError
from spma_jax.training.procedure import Task, derive_rng, derive_seed


def task_sizes(settings: IncrementalSettings, available: int) -> list[int]:
    """The number of classes in each task. Where they do not divide, earlier tasks get more."""
    total = settings.data.num_classes or available
    if sizes := list(settings.task_sizes):
        if (
            settings.first_task_classes
            or sum(sizes) > available
            or settings.data.num_classes not in (0, sum(sizes))
        ):
            raise UsageError(
                f"task_sizes adds up to {sum(sizes)} of the source's {available} classes. It must "
                "fit them and any data.num_classes, and takes the place of first_task_classes."
            )
        return sizes
    if total > available:
        raise UsageError(f"data.num_classes is {total}, but data.source has {available} classes")
    first = [settings.first_task_classes] if settings.first_task_classes else []
    classes, tasks = total - sum(first), settings.num_tasks - len(first)
    if classes < tasks or (classes and not tasks):
        wish = f" with first_task_classes={first[0]}" if first else ""
        raise UsageError(f"{total} classes cannot fill num_tasks={settings.num_tasks}{wish}")
    return first + [classes // tasks + (index < classes % tasks) for index in range(tasks)]


def class_order(settings: IncrementalSettings, names: Sequence[str], seed: int) -> np.ndarray:
    """The source's classes, in the order that they are learned."""
    data, available = settings.data, len(names)
    if data.class_order == "seed":
        return np.random.RandomState(seed).permutation(available)
    if data.class_order == "paper" and len(data.paper_order) == available:
        return np.array(data.paper_order)
    if data.class_order == "paper" and sorted(data.paper_classes) == sorted(names):
        return np.array([names.index(name) for name in data.paper_classes])
    return np.arange(available)


def require_test_images(settings: IncrementalSettings, domain: Domain, seed: int) -> None:
    """A class of one image has none, and so cannot fill a task on its own."""
    names, sizes = domain.class_names, task_sizes(settings, len(domain.class_names))
    for classes in np.split(class_order(settings, names, seed), np.cumsum(sizes))[:-1]:
        if not np.isin(classes, domain.test.labels).any():
            raise UsageError(f"the task of {[names[k] for k in classes[:10]]} has no test image")


class TaskSequence:
    """One seed's tasks, which count from 0. Labels count the classes in the order of learning."""

    def __init__(self, plan: MethodPlan, domain: Domain, seed: int, pretrained: Any = None) -> None:
        self._settings = settings = plan.settings
        self._preset, self._seed, self._pretrained = plan.preset, seed, pretrained
        self.test_origin, self.input_shape = domain.test_origin, domain.input_shape
        sizes = task_sizes(settings, len(domain.class_names))
        order = class_order(settings, domain.class_names, seed)
        self.order, place = order[: sum(sizes)], np.argsort(order).astype(np.int32)
        self.task_of_class = np.repeat(np.arange(len(sizes)), sizes)
        self._view = View.for_training(settings.data, domain.input_shape)
        self._train = replace(domain.train, labels=place[domain.train.labels], paths=None)
        self._test = Split(domain.test.inputs, place[domain.test.labels])
        self._rows = [
            np.flatnonzero(np.isin(self._train.labels, np.flatnonzero(self.task_of_class == index)))
            for index in range(len(sizes))
        ]

    def test_data(self) -> Dataset:
        used = np.flatnonzero(self._test.labels < len(self.order))
        return self._dataset(self._test.take(used)).on_device().unaugmented()

    def task(self, index: int, with_earlier: bool = False) -> Task:
        """That task's data, on the host. It holds earlier tasks' images only if asked to."""
        indices = range(index + 1) if with_earlier else [index]
        rows = np.concatenate([self._rows[i] for i in indices])
        held_out = np.concatenate([self._rows[i][self.held_out(i)] for i in indices])
        # Repeating rows gives the later tasks one shape, and so one compiled step.
        sizes = list(map(len, self._rows))
        capacity = sizes[0] if index == 0 else sum(sizes) if with_earlier else max(sizes[1:])
        is_everything = np.array_equal(rows, np.arange(len(self._train.labels)))
        data = self._train if is_everything else self._train.take(np.resize(rows, capacity))
        return Task(
            self._dataset(data),
            np.flatnonzero(~np.isin(rows, held_out)),
            self._settings.epochs,
            self._settings.batch_size,
            derive_seed(self._seed, f"task {index}"),
            drop_last=True,
            pretrained=self._pretrained,
        )

    def held_out(self, index: int) -> np.ndarray:
        """The rows of the task's data that are not learned from."""
        own, preset = self._examples(index), self._preset
        rng = derive_rng(self._seed, f"held out {index}")
        if preset.holdout or self.test_origin == "held-out":  # That hold-out calibrates too.
            rows = share_per_class(own.labels, preset.holdout, rng)
        else:
            sizes, total = np.bincount(own.labels), sum(map(len, self._rows))
            counts = np.minimum(-(-sizes * preset.holdout_examples // total), sizes // 10)
            rows = first_per_class(own.labels, counts, rng)
        is_grouped = self._settings.data.group_equal and len(rows)
        return in_whole_groups(rows, own.digests, own.labels) if is_grouped else rows

    def folds(self, index: int) -> np.ndarray:
        """The fold of each row that the task learns from."""
        own = self._learned_in(index)
        return folds_of(own.labels, own.digests)

    def learned(self, last: int) -> Learned:
        """The examples that are learned up to that task."""
        return Learned.of(*map(self._learned_in, range(last + 1)))

    def _learned_in(self, index: int) -> Learned:
        return Learned(*(np.delete(array, self.held_out(index)) for array in self._examples(index)))

    def _examples(self, index: int) -> Learned:
        rows = self._rows[index]
        return Learned(np.asarray(self._train.digests)[rows], self._train.labels[rows])

    def _dataset(self, split: Split) -> Dataset:
        return Dataset.of(split, self._view)
