"""Contexts around a network whose features are known, so that a drift can be planted."""

import flax.linen as nn
import jax
import numpy as np

from spma_jax.data.dataset import Dataset
from spma_jax.method import Batch, CurrentTask, Head, Network, Phase, Query, Setup, Sgd
from spma_jax.networks.architectures import Architecture, Embedding
from spma_jax.training.task import Task
from tests import tiny

DIM, CLASSES = 3, 4
OLD = np.arange(CLASSES) < 2


class Planted(nn.Module):
    """x @ matrix + offset, plus `bend` where the first input is positive."""

    def __call__(self, inputs, training):
        p = self.variables["params"]
        return inputs @ p["matrix"] + p["offset"] + (inputs[:, :1] > 0) * p["bend"]


ARCHITECTURE = Architecture(Embedding(Planted()), Head(), (DIM,))


def network(matrix=None, offset=(0, 0, 0), bend=(0, 0, 0), kernel=None):
    rng = np.random.RandomState(5)
    backbone = {"matrix": np.eye(DIM) if matrix is None else matrix, "offset": offset, "bend": bend}
    head = {
        "kernel": rng.normal(size=(DIM, CLASSES)) if kernel is None else kernel,
        "bias": np.zeros(CLASSES),
    }
    params = {"network": {"backbone": backbone}, "head": head}
    as_array = lambda value: np.array(value, np.float32)  # noqa: E731
    is_leaf = lambda value: not isinstance(value, dict)  # noqa: E731
    return Network(jax.tree.map(as_array, params, is_leaf=is_leaf), {}, ARCHITECTURE)


def method(name):
    return tiny.recipe(name).method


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
        task = Task(Dataset(rows, labels, 0, None), np.arange(len(rows)), np.uint32(0))
        new = np.isin(np.arange(CLASSES), labels)
        memory = method.end_task(CurrentTask(now, old, memory, dict, seen, new, task))
        old, seen = now, seen | new
    return memory


def scores(method, memory, features):
    return np.asarray(method.scores(Query(np.float32(features), None, memory)))


def batch_of(features, logits, labels, old_features, classes=~OLD, **fields):
    """A batch of the first epoch of five. Its cross-entropy is among `classes`."""
    usual = dict(old_classes=OLD, new_classes=~OLD, network=None, old_network=None, memory={})
    usual |= dict(params={}, key=jax.random.key(0), epoch=0, phase=Phase(Sgd(0.1), 5, len(labels)))
    mask = fields.pop("mask", jax.numpy.ones(len(labels), bool))
    return Batch(features, logits, labels, mask, lambda: old_features, classes, **usual | fields)


def batch(now, old, rows, labels, classes=~OLD, **fields):
    features, fields = now.features(rows), fields | dict(network=now, old_network=old)
    return batch_of(features, now.logits(features), labels, old.features(rows), classes, **fields)


def terms(method, memory, now, old, rows, labels):
    """The loss of a batch that ends in a row of padding."""
    rows, labels = np.append(rows, [[9, 9, 9]], 0), np.append(labels, labels[0])
    mask = np.arange(len(rows)) < len(rows) - 1
    return method.loss(batch(now, old, rows, labels, mask=mask, memory=jax.device_put(memory)))
