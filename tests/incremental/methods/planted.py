"""Contexts around a network whose features are known, so that a drift can be planted."""

from dataclasses import dataclass

import jax
import numpy as np

from spma_jax.data.dataset import Dataset
from spma_jax.method import Batch, CurrentTask, Network, Query, Setup
from spma_jax.training.procedure import Task
from tests import tiny

DIM, CLASSES = 3, 4
OLD = np.arange(CLASSES) < 2


@dataclass(frozen=True)
class Planted:
    """x @ matrix + offset, plus `bend` where the first input is positive. Then a linear head."""

    def features(self, learner, inputs):
        p = learner.params["network"]
        return inputs @ p["matrix"] + p["offset"] + (inputs[:, :1] > 0) * p["bend"]

    def logits(self, learner, features):
        return features @ learner.params["head"]["kernel"] + learner.params["head"]["bias"]


def network(matrix=None, offset=(0, 0, 0), bend=(0, 0, 0), kernel=None):
    rng = np.random.RandomState(5)
    backbone = {"matrix": np.eye(DIM) if matrix is None else matrix, "offset": offset, "bend": bend}
    head = {
        "kernel": rng.normal(size=(DIM, CLASSES)) if kernel is None else kernel,
        "bias": np.zeros(CLASSES),
    }
    params = {"network": backbone, "head": head}
    as_array = lambda value: np.array(value, np.float32)  # noqa: E731
    is_leaf = lambda value: not isinstance(value, dict)  # noqa: E731
    return Network(jax.tree.map(as_array, params, is_leaf=is_leaf), {}, Planted())


def method(name):
    return tiny.plan(name).method


def clouds(centres, first_label, count=200, spread=0.3):
    noise = np.random.RandomState(first_label).normal(size=(len(centres), count, DIM))
    rows = np.array(centres)[:, None] + spread * (noise - noise.mean(1, keepdims=True))
    labels = first_label + np.repeat(np.arange(len(centres), dtype=np.int32), count)
    return np.concatenate(rows).astype(np.float32), labels


def learn(method, *tasks):
    """The memory after each (network, (rows, labels)) in turn."""
    zeros = jax.tree.map(np.zeros_like, network().params)
    memory, old, seen = (
        method.init_memory(Setup(CLASSES, DIM, zeros)),
        None,
        np.zeros(CLASSES, bool),
    )
    for now, (rows, labels) in tasks:
        task = Task(Dataset(rows, labels, 0, None), np.arange(len(rows)), 1, 1, np.uint32(0))
        new = np.isin(np.arange(CLASSES), labels)
        memory = method.end_task(CurrentTask(now, old, memory, {}, seen, new, task))
        old, seen = now, seen | new
    return memory


def scores(method, memory, features):
    return np.asarray(method.scores(Query(np.float32(features), None, memory)))


def terms(method, memory, now, old, rows, labels):
    """The loss of a batch that ends in a row of padding."""
    rows, labels = np.append(rows, [[9, 9, 9]], 0), np.append(labels, labels[0])
    features, mask = now.features(rows), np.arange(len(rows)) < len(rows) - 1
    shared = ~OLD, OLD, ~OLD, now, old, jax.device_put(memory), {}, jax.random.key(0), 0
    batch = Batch(features, now.logits(features), labels, mask, lambda: old.features(rows), *shared)
    return method.loss(batch)
