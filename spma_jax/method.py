"""`spma_jax.Method`, which baselines and users' own methods subclass, and what its hooks get."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from spma_jax._maths.rows import cross_entropy, masked_mean
from spma_jax.settings.run import MethodSettings
from spma_jax.system import hosts
from spma_jax.training.inference import map_rows
from spma_jax.training.procedure import Learner, Task, derive_rng, derive_seed

Arrays = dict[str, Any]

_VALUES_IN_A_CHUNK, _FEWEST_IN_A_CHUNK = 2**22, 4096


class _DefaultSettings:
    def __get__(self, method: "Method | None", _: type) -> Any:
        if method is None:  # Else a dataclass would take this for the default of its own field.
            raise AttributeError("settings")
        return vars(method).setdefault("settings", method.Settings())


class Method:
    """A way to go on learning. As it stands it is plain fine-tuning: override what differs.

    All that a method learns must be in its memory, since nothing that it sets on `self` is saved.
    Declare its settings in a nested `class Settings(spma_jax.MethodSettings)`.
    """

    Settings: Any = MethodSettings
    settings: Any = _DefaultSettings()  # an instance of `Settings`, with the config's values
    # Methods with an equal key train equal networks, and so train them only once.
    _training_key = ""
    _holds_settings = True

    def init_memory(self, setup: "Setup") -> Arrays:
        """Returns the arrays to carry from task to task. Their shapes are final."""
        return {}

    def init_params(self, setup: "Setup") -> Arrays:
        """Returns parameters that each later task trains, together with the network."""
        return {}

    def start_epoch(self, task: "CurrentTask") -> Arrays:
        """Returns the new memory. It runs on the host, before each epoch of a later task."""
        return task.memory

    def loss(self, batch: "Batch") -> dict[str, jax.Array]:
        """Returns scalar terms by name, which are summed. It runs under `jit` in later tasks."""
        return {"cross_entropy": batch.cross_entropy()}

    def select_examples(self, task: "CurrentTask") -> np.ndarray:
        """Returns indices into `task.labels`, best first, of the examples to store for replay."""
        return task.rng.permutation(len(task.labels))

    def end_task(self, task: "CurrentTask") -> Arrays:
        """Returns the new memory. It runs on the host after every task, the first one too."""
        return task.memory

    def scores(self, query: "Query") -> jax.Array:
        """Returns (n, classes) scores, under `jit`. Classes still to come are masked for you."""
        return query.logits

    def _final_head(self, task: "CurrentTask") -> Arrays:
        """The head's parameters to keep of a later task."""
        return task.network.params["head"]

    def _familiarity(self, query: "Query") -> jax.Array:
        """How well each row fits each class, for a method whose scores only compare classes."""
        return self.scores(query)

    def _drawn_scores(self, memory: Arrays) -> tuple[np.ndarray, np.ndarray] | None:
        """The scores and labels of made-up examples, if an update can change the scores' scale."""
        return None

    def _after_removal(self, memory: Arrays) -> Arrays:
        """The memory without any trace that it can lose of classes whose own entries are gone."""
        return memory

    def _overrides(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(Method, hook)


class Architecture(Protocol):
    def features(self, learner: Learner, inputs: jax.Array) -> jax.Array: ...

    def logits(self, learner: Learner, features: jax.Array) -> jax.Array: ...


class Network(struct.PyTreeNode):
    """A pytree of a backbone and its head, in inference mode. `replace` makes a changed copy."""

    params: Any
    batch_stats: Any
    architecture: Architecture = struct.field(pytree_node=False)

    @classmethod
    def _of(cls, learner: Learner, architecture: Architecture) -> "Network":
        params = {name: part for name, part in learner.params.items() if name != "method"}
        return cls(params, learner.batch_stats, architecture)

    def features(self, inputs: jax.Array) -> jax.Array:
        """Returns the backbone's (n, d) features."""
        return self.architecture.features(Learner(self.params, self.batch_stats), inputs)

    def logits(self, features: jax.Array) -> jax.Array:
        """Returns the head's (n, classes) outputs."""
        return self.architecture.logits(Learner(self.params, self.batch_stats), features)


@dataclass(frozen=True)
class Setup:
    """What `init_memory` and `init_params` are told."""

    num_classes: int  # of all tasks together
    feature_dim: int
    params: Any  # zeros, shaped as a network's
    key: Any = None  # for `init_params`: a JAX random key, new in each task
    memory: Arrays | None = None  # for `init_params`: what the last task's `end_task` returned


@dataclass(frozen=True)
class Batch:
    """What `loss` is given: the whole batch, however many devices share it."""

    features: jax.Array
    logits: jax.Array
    labels: jax.Array  # count the classes in the order of learning
    mask: jax.Array  # False for the rows that pad the batch
    _embed_old: Callable[[], jax.Array]
    _classes: jax.Array  # those that the rows can have
    old_classes: jax.Array  # a mask of the classes of earlier tasks
    new_classes: jax.Array  # a mask of this task's
    network: Network
    old_network: Network  # as the task began
    memory: Arrays
    params: Arrays  # from `init_params`, as trained so far
    key: jax.Array  # a JAX random key, new in each step
    epoch: jax.Array  # from 0
    replay: "Batch | None" = None  # this step's stored examples, if the method has any
    _epochs: int = 1
    _stored_logits: Any = None  # of replayed examples, if the method's settings ask for them

    @property
    def anchors(self) -> "Batch | None":
        """SPMA's name for `replay`."""
        return self.replay

    @property
    def old_features(self) -> jax.Array:
        """The old network's features of the same inputs. They have no gradient."""
        # Not cached, as a first use inside `lax.cond` would leak a tracer. XLA merges the passes.
        return jax.lax.stop_gradient(self._embed_old())

    @property
    def old_logits(self) -> jax.Array:
        """The old network's logits of the same inputs."""
        return self.old_network.logits(self.old_features)

    def mean(self, values: jax.Array) -> jax.Array:
        """Averages one value for each row, without the rows that pad the batch."""
        if jnp.shape(values) != self.mask.shape:
            raise ValueError(f"mean takes one value for each row, but got {jnp.shape(values)}")
        return masked_mean(values, self.mask)

    def cross_entropy(self, among: jax.Array | None = None) -> jax.Array:
        """Among a mask of classes: by default `softmax_over`'s, or for `replay` all so far."""
        among = self._classes if among is None else among
        return cross_entropy(jnp.where(among, self.logits, -jnp.inf), self.labels, self.mask)


@dataclass(frozen=True)
class CurrentTask:
    """What the hooks on the host are given. Of earlier tasks' images it holds only `replay`."""

    network: Network
    old_network: Network | None  # as the task began; None in the first task
    memory: Arrays
    params: Arrays  # from `init_params`, as trained so far
    old_classes: np.ndarray  # a mask of the classes of earlier tasks
    new_classes: np.ndarray  # a mask of this task's
    _task: Task
    epoch: int | None = None  # the one that is about to start, or None once the task is trained
    replay: "CurrentTask | None" = None  # the same view of the stored examples, if there are any
    _places: int = 0  # for stored examples

    @functools.cached_property
    def labels(self) -> np.ndarray:
        """The class of each training example."""
        return self._task.labels

    @functools.cached_property
    def rng(self) -> np.random.RandomState:
        """A NumPy generator, seeded by the run, the task and the epoch."""
        purpose = "end of task" if self.epoch is None else f"epoch {self.epoch}"
        return derive_rng(int(self._task.seed), purpose)

    def features(self, *, old: bool = False, augmented: bool = False) -> np.ndarray:
        """Returns each example's features in float64. Every call sees the same augmentation."""
        network = self.old_network if old else self.network
        if network is None:
            raise ValueError("the first task has no old features")
        return self._map(_features, network, self._task.rows, augmented).astype(np.float64)

    def inputs(self, rows: np.ndarray, *, augmented: bool = False) -> np.ndarray:
        """Returns what a network takes, for some indices into `labels`."""
        # Hosts share this pass, but may have chosen their rows with other rounding.
        rows = hosts.from_leader(lambda: np.asarray(rows))
        return self._map(_inputs, None, self._task.rows[rows], augmented)

    def class_means(self, features: np.ndarray) -> np.ndarray:
        """Returns the mean feature of each class, shaped (classes, d). Absent ones get zeros."""
        counts = np.bincount(self.labels, minlength=len(self.new_classes))
        sums = np.zeros((len(counts), features.shape[1]))
        np.add.at(sums, self.labels, features)
        return sums / np.maximum(counts, 1)[:, None]

    def _chunks(self, width: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields `features()` and `labels` in parts, sized for rows of `width` values."""
        size = max(_VALUES_IN_A_CHUNK // width, _FEWEST_IN_A_CHUNK)
        for part in (slice(start, start + size) for start in range(0, len(self.labels), size)):
            features = self._map(_features, self.network, self._task.rows[part], False)
            yield features.astype(np.float64), self.labels[part]

    def _map(self, function: Any, network: Any, rows: np.ndarray, augmented: bool) -> np.ndarray:
        data = self._task.train if augmented else self._task.train.unaugmented()
        purpose = "last view" if self.epoch is None else f"view {self.epoch}"
        seed = self._task.seed_for(purpose) if augmented else None
        return map_rows(function, None, network, data, rows, seed)


@dataclass(frozen=True)
class Query:
    """What `scores` is given: images to classify, with nothing to tell which task they are from."""

    features: jax.Array
    logits: jax.Array
    memory: Arrays


def own_params(method: Method, setup: Setup, memory: Arrays, task_seed: Any) -> Arrays:
    """The method's fresh parameters under the key "method", or nothing if it has none."""
    key = jax.random.key(derive_seed(int(task_seed), "method"))
    params = method.init_params(replace(setup, key=key, memory=memory))
    return {"method": jax.tree.map(lambda a: jnp.asarray(a, jnp.float32), params)} if params else {}


def _features(_: None, network: Network, inputs: jax.Array) -> jax.Array:
    return network.features(inputs)


def _inputs(_: None, __: None, inputs: jax.Array) -> jax.Array:
    return inputs
