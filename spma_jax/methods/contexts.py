"""What the hooks of a `Method` are handed. docs/own_method.md describes each attribute."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from spma_jax._maths.rows import masked_mean
from spma_jax.methods.classifying import cross_entropy
from spma_jax.training import hosts
from spma_jax.training.inference import map_rows
from spma_jax.training.procedure import Learner, Task, derive_rng, derive_seed


class Architecture(Protocol):
    def features(self, learner: Learner, inputs: jax.Array) -> jax.Array: ...

    def logits(self, learner: Learner, features: jax.Array) -> jax.Array: ...


class Network(struct.PyTreeNode):
    """A backbone and its head, under BatchNorm's running statistics. A pytree."""

    params: Any
    batch_stats: Any
    architecture: Architecture = struct.field(pytree_node=False)

    def features(self, inputs: jax.Array) -> jax.Array:
        return self.architecture.features(Learner(self.params, self.batch_stats), inputs)

    def logits(self, features: jax.Array) -> jax.Array:
        return self.architecture.logits(Learner(self.params, self.batch_stats), features)


@dataclass(frozen=True)
class Setup:
    num_classes: int
    feature_dim: int
    params: Any  # zeros, shaped as a network's


@dataclass(frozen=True)
class Batch:
    """The whole batch, however many devices share it."""

    features: jax.Array
    logits: jax.Array
    labels: jax.Array
    mask: jax.Array
    old_classes: jax.Array
    new_classes: jax.Array
    network: Network
    old_network: Network
    memory: Any
    key: jax.Array
    epoch: jax.Array
    _embed_old: Callable[[], jax.Array]
    anchors: "Batch | None" = None

    @property
    def old_features(self) -> jax.Array:
        # Not cached, as a first use inside `lax.cond` would leak a tracer. XLA merges the passes.
        return jax.lax.stop_gradient(self._embed_old())

    @property
    def old_logits(self) -> jax.Array:
        return self.old_network.logits(self.old_features)

    def mean(self, values: jax.Array) -> jax.Array:
        """Of one value for each row, without the rows that pad the batch."""
        if jnp.shape(values) != self.mask.shape:
            raise ValueError(f"mean takes one value for each row, but got {jnp.shape(values)}")
        return masked_mean(values, self.mask)

    def cross_entropy(self, among: jax.Array | None = None) -> jax.Array:
        """Among a mask of the classes; by default, the new ones."""
        among = self.new_classes if among is None else among
        return cross_entropy(jnp.where(among, self.logits, -jnp.inf), self.labels, self.mask)


@dataclass(frozen=True)
class FinishedTask:
    """A task that has just been trained. It holds no other task's images."""

    network: Network
    old_network: Network | None
    memory: dict[str, Any]
    old_classes: np.ndarray
    new_classes: np.ndarray
    _task: Task

    @functools.cached_property
    def labels(self) -> np.ndarray:
        return np.asarray(self._task.train.labels)[self._task.rows]

    @functools.cached_property
    def rng(self) -> np.random.RandomState:
        return derive_rng(int(self._task.seed), "end of task")

    def features(self, *, old: bool = False, augmented: bool = False) -> np.ndarray:
        """In float64, for each label. Every call sees the same augmentation."""
        network = self.old_network if old else self.network
        if network is None:
            raise ValueError("the first task has no old features")
        return self._map(_features, network, self._task.rows, augmented).astype(np.float64)

    def inputs(self, rows: np.ndarray, *, augmented: bool = False) -> np.ndarray:
        """What a network takes, for some places in `labels`."""
        # Hosts share this pass, but may have chosen their rows with other rounding.
        rows = hosts.from_leader(lambda: np.asarray(rows))
        return self._map(_inputs, None, self._task.rows[rows], augmented)

    def class_means(self, features: np.ndarray) -> np.ndarray:
        """(classes, d) means of the task's rows. Other classes get zeros."""
        members = self.labels == np.arange(len(self.new_classes))[:, None]
        return members @ features / np.maximum(members.sum(1, keepdims=True), 1)

    def _map(self, function: Any, network: Any, rows: np.ndarray, augmented: bool) -> np.ndarray:
        data = self._task.train if augmented else self._task.train.unaugmented()
        seed = derive_seed(int(self._task.seed), "last view") if augmented else None
        return map_rows(function, None, network, data, rows, seed)


@dataclass(frozen=True)
class Query:
    """Images to classify. Nothing tells which task they are from."""

    features: jax.Array
    logits: jax.Array
    memory: dict[str, Any]


def _features(_: None, network: Network, inputs: jax.Array) -> jax.Array:
    return network.features(inputs)


def _inputs(_: None, __: None, inputs: jax.Array) -> jax.Array:
    return inputs
