"""What a method's hooks are given."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Generic, Self

import jax
import jax.numpy as jnp
import numpy as np
from typing_extensions import TypeVar

from spma_jax._maths.rows import cross_entropy, masked_mean
from spma_jax.data.dataset import Dataset
from spma_jax.method.phases import Phase
from spma_jax.networks.architectures import Network, Params, row_scale_of
from spma_jax.system import hosts
from spma_jax.training.inference import features_of
from spma_jax.training.task import Task, derive_rng

# What a method carries from task to task: a pytree of arrays, such as a NamedTuple or a dict.
Memory = TypeVar("Memory", default=Any)

_VALUES_IN_A_CHUNK, _FEWEST_IN_A_CHUNK = 2**21, 4096


@dataclass(frozen=True)
class Setup(Generic[Memory]):
    """What `init_memory` and `init_params` are told."""

    num_classes: int  # of all tasks together
    feature_dim: int
    params: Params  # zeros, shaped as a network's
    key: jax.Array = None  # type: ignore[assignment]  # for `init_params`: new in each task
    memory: Memory | None = None  # for `init_params`: what the last task's `end_task` returned


@dataclass(frozen=True)
class Batch(Generic[Memory]):
    """What `loss` is given: the whole batch, however many devices share it."""

    features: jax.Array  # (n, d)
    logits: jax.Array  # (n, classes), with a column for every class of the model
    labels: jax.Array  # count the classes in the order of learning
    mask: jax.Array  # False for the rows that pad the batch
    _embed_old: Callable[[], jax.Array]
    _classes: jax.Array  # those that the rows can have
    old_classes: jax.Array  # a mask of the classes of earlier tasks
    new_classes: jax.Array  # a mask of this task's
    network: Network
    old_network: Network  # as the task began
    memory: Memory
    params: Params  # from `init_params`, as trained so far
    key: jax.Array  # a JAX random key, new in each step
    epoch: jax.Array  # from 0
    phase: Phase
    replay: "Batch[Memory] | None" = None  # this step's stored examples, if the method has any
    stored_logits: jax.Array | None = None  # of those, if the method `stores_logits`
    _intermediates: Callable[[], Params] = dict

    @property
    def anchors(self) -> "Batch[Memory] | None":
        """SPMA's name for `replay`."""
        return self.replay

    @property
    def seen_classes(self) -> jax.Array:
        """A mask of the old classes and the new."""
        return self.old_classes | self.new_classes

    @property
    def old_features(self) -> jax.Array:
        """The old network's features of the same inputs. They have no gradient."""
        # Not cached, as a first use inside `lax.cond` would leak a tracer. XLA merges the passes.
        return jax.lax.stop_gradient(self._embed_old())

    @property
    def old_logits(self) -> jax.Array:
        """The old network's logits of the same inputs. Only those of `old_classes` are trained."""
        return self.old_network.logits(self.old_features)

    @property
    def intermediates(self) -> dict[str, tuple[jax.Array, ...]]:
        """`network.intermediates` of the same inputs. Only those that you use are computed."""
        return self._intermediates()

    def mean(self, values: jax.Array) -> jax.Array:
        """Averages one value for each row, without the rows that pad the batch."""
        if jnp.shape(values) != self.mask.shape:
            raise ValueError(f"mean takes one value for each row, but got {jnp.shape(values)}")
        return masked_mean(values, self.mask)

    def cross_entropy(self, among: jax.Array | None = None) -> jax.Array:
        """Returns the mean cross-entropy among a mask of classes.

        By default those are `softmax_over`'s, or for `replay` all so far.
        """
        among = self._classes if among is None else among
        return cross_entropy(jnp.where(among, self.logits, -jnp.inf), self.labels, self.mask)

    def take(self, rows: slice) -> Self:
        """Returns a batch of only those rows."""
        names = "features", "logits", "labels", "mask", "stored_logits"
        arrays = jax.tree.map(lambda array: array[rows], {n: getattr(self, n) for n in names})
        return replace(
            self,
            _embed_old=lambda: self._embed_old()[rows],
            _intermediates=lambda: jax.tree.map(lambda array: array[rows], self.intermediates),
            **arrays,
        )


@dataclass(frozen=True)
class ReplayStep(Generic[Memory]):
    """What `draw_replay` is given."""

    stored: jax.Array  # how many examples there are to draw from
    index: jax.Array  # of the step in its phase, from 0
    key: jax.Array  # a JAX random key, new in each step
    task_key: jax.Array  # one that is the same in every step
    memory: Memory


@dataclass(frozen=True)
class Gradients(Generic[Memory]):
    """What `change_gradients` is given. Gradients lie under "network", "head" and any "method"."""

    total: Params  # of the sum of the loss's terms, over the whole batch
    of: Callable[[Callable[[Batch[Memory]], jax.Array]], Params]  # those of any other loss
    memory: Memory


@dataclass(frozen=True)
class CurrentTask(Generic[Memory]):
    """What the hooks on the host are given. Of earlier tasks' images it holds only `replay`."""

    network: Network
    old_network: Network | None  # as the task began; None in the first task
    memory: Memory  # a copy, which a hook may change
    _params: Callable[[], Params]
    old_classes: np.ndarray  # a mask of the classes of earlier tasks
    new_classes: np.ndarray  # a mask of this task's
    _task: Task
    epoch: int | None = None  # the one that is about to start, or None outside `start_epoch`
    replay: "CurrentTask[Memory] | None" = None  # the same view of any stored examples
    # In cross-validation, `end_task` can save work where one of these is False.
    is_scored: bool = True  # whether `scores` will read the memory that it returns
    is_built_on: bool = True  # whether anything else will

    @functools.cached_property
    def params(self) -> Params:
        """Those from `init_params`, as trained so far."""
        return jax.tree.map(np.array, jax.device_get(self._params()))

    @functools.cached_property
    def labels(self) -> np.ndarray:
        """The class of each training example."""
        return self._task.labels

    @functools.cached_property
    def rng(self) -> np.random.RandomState:
        """A NumPy generator, seeded by the run, the task and the epoch."""
        purpose = "end of task" if self.epoch is None else f"epoch {self.epoch}"
        return derive_rng(self._task.seed, purpose)

    @property
    def run_seed(self) -> int:
        return self._task.run_seed

    def seed_for(self, purpose: str) -> np.uint32:
        """Returns a seed that is this task's own, and differs for each purpose."""
        return self._task.seed_for(purpose)

    @property
    def batch_size(self) -> int:
        """In `start_task` and `start_epoch`, the examples in a batch."""
        return self._task.batch_size

    @property
    def capacity(self) -> int:
        """A number of rows that holds any later task. Padding to it saves compiling anew."""
        return len(self._task.train.labels)

    @property
    def is_mirrored(self) -> bool:
        """Whether training mirrors the images at random."""
        return self._task.train.view is not None and self._task.train.view.flip

    def features(
        self,
        *,
        old: bool = False,
        augmented: bool = False,
        mirrored: bool = False,
        rows: np.ndarray | slice = slice(None),
        seed: np.uint32 | None = None,
    ) -> np.ndarray:
        """Returns the features in float64 of each example, or of those `rows` of `labels`.

        Every call sees the same augmentation, unless it gives a `seed` for another.
        """
        network = self.old_network if old else self.network
        if network is None:
            raise ValueError("the first task has no old features")
        view = self._view(self._task.rows[rows], augmented, seed)
        return features_of(network, *view, mirrored=mirrored).astype(np.float64)

    def inputs(self, rows: np.ndarray, *, augmented: bool = False) -> np.ndarray:
        """Returns what a network takes, for some indices into `labels`."""
        # Hosts share this pass, but may have chosen their rows with other rounding.
        rows = hosts.from_leader(lambda: np.asarray(rows))
        return features_of(None, *self._view(self._task.rows[rows], augmented, None))

    def class_means(self, features: np.ndarray) -> np.ndarray:
        """Returns the mean feature of each class, shaped (classes, d). Absent ones get zeros."""
        counts = np.bincount(self.labels, minlength=len(self.new_classes))
        sums = np.zeros((len(counts), features.shape[1]))
        np.add.at(sums, self.labels, features)
        return sums / np.maximum(counts, 1)[:, None]

    def chunks(self, width: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields `features()` and `labels` in parts, sized for rows of `width` values."""
        for features, labels, _ in self.weighted_chunks(width):
            yield features.astype(np.float64), labels

    def weighted_chunks(
        self, width: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray | None]]:
        """Yields `chunks` in float32, with the examples' `sample_weight` if they have any."""
        size, weights = max(_VALUES_IN_A_CHUNK // width, _FEWEST_IN_A_CHUNK), self._task.weights
        for part in (slice(start, start + size) for start in range(0, len(self.labels), size)):
            rows = self._task.rows[part]
            features = features_of(self.network, *self._view(rows, False, None))
            yield features, self.labels[part], None if weights is None else weights[rows]

    def parts(self, most: int) -> list[Self]:
        """Returns parts of the task for threads to read, or the whole if that needs a device."""
        if row_scale_of(self.network) is None:
            return [self]
        shares = np.array_split(self._task.rows, most)
        return [replace(self, _task=replace(self._task, rows=rows)) for rows in shares]

    def _view(
        self, rows: np.ndarray, augmented: bool, seed: np.uint32 | None
    ) -> tuple[Dataset, np.ndarray, np.uint32 | None]:
        if not augmented:
            return self._task.train.unaugmented(), rows, None
        purpose = "last view" if self.epoch is None else f"view {self.epoch}"
        return self._task.train, rows, self.seed_for(purpose) if seed is None else seed


@dataclass(frozen=True)
class Query(Generic[Memory]):
    """What `scores` is given: images to classify, with nothing to tell which task they are from."""

    features: jax.Array
    logits: jax.Array  # None if the method keeps no head
    memory: Memory
