"""What the loop asks of a method: a `Procedure` for each phase of training."""

import abc
import zlib
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np
import optax
from flax import struct

from spma_jax.data.dataset import Dataset
from spma_jax.networks.frozen import frozen_in, with_frozen

Memory = TypeVar("Memory")


class Learner(struct.PyTreeNode, Generic[Memory]):
    """The state that a method carries through a task, and on to the next."""

    params: Any  # trained by the optimizer
    batch_stats: Any  # replaced by each step, but for the weights of a frozen backbone
    memory: Memory = None  # type: ignore[assignment]  # read by steps, changed by hooks

    @property
    def variables(self) -> dict[str, Any]:
        return {"params": self.params, "batch_stats": self.batch_stats}


def derive_seed(seed: int, purpose: str) -> np.uint32:
    """An independent seed for each purpose, so that no draw depends on what ran before it."""
    return np.random.SeedSequence([seed, zlib.crc32(purpose.encode())]).generate_state(1)[0]


def derive_rng(seed: int, purpose: str) -> np.random.RandomState:
    return np.random.RandomState(derive_seed(seed, purpose))


@dataclass(frozen=True)
class Task:
    """The data and schedule of one phase of training."""

    train: Dataset
    rows: np.ndarray  # the rows of `train` to learn from
    epochs: int
    batch_size: int
    seed: np.uint32
    held_out: Dataset | None = None  # training images kept aside for validation
    drop_last: bool = False  # skip a short last batch, unless it is the only one
    pretrained: Any = None  # the pretrained variables of the backbone, if any

    @property
    def labels(self) -> np.ndarray:
        """Returns the class of each of `rows`."""
        return np.asarray(self.train.labels)[self.rows]

    def seed_for(self, purpose: str) -> np.uint32:
        return derive_seed(int(self.seed), purpose)

    def on_device(self) -> "Task":
        return replace(self, train=self.train.on_device())

    def starting_variables(self, fresh: dict[str, Any]) -> tuple[Any, ...]:
        """Returns the params and batch statistics of `fresh`, with any pretrained backbone's."""
        params, batch_stats = (fresh.get(name, {}) for name in ("params", "batch_stats"))
        if frozen_in(batch_stats) is not None:
            return params, with_frozen(batch_stats, self.pretrained)
        given = {name: {"backbone": part} for name, part in (self.pretrained or {}).items()}
        return params | given.get("params", {}), batch_stats | given.get("batch_stats", {})

    @property
    def steps_per_epoch(self) -> int:
        full, rest = divmod(len(self.rows), self.batch_size)
        return max(full, 1) if self.drop_last else full + bool(rest)

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch


@dataclass(frozen=True)
class Step:
    """One batch, as a method's loss sees it under jit or pmap."""

    inputs: jax.Array  # this device's share
    labels: jax.Array  # of the whole batch
    mask: jax.Array  # of the whole batch; False for padding
    index: jax.Array  # counts from 0 through the task
    epoch: jax.Array
    task_key: jax.Array  # the same in every step and on every device
    axis_name: str | None

    @property
    def rngs(self) -> dict[str, jax.Array]:
        """The keys for a network in training. Each device draws its own dropout masks."""
        device = 0 if self.axis_name is None else jax.lax.axis_index(self.axis_name)
        return {"dropout": jax.random.fold_in(self.key("dropout"), device)}

    def key(self, purpose: str) -> jax.Array:
        """A random key that is new in each step, and the same on every device."""
        key = jax.random.fold_in(self.task_key, zlib.crc32(purpose.encode()))
        return jax.random.fold_in(key, self.index)

    def share(self, whole: jax.Array) -> jax.Array:
        """Returns this device's rows of a whole batch."""
        return device_share(whole, self.axis_name)

    def gather(self, shares: Any) -> Any:
        """Joins each device's rows into the whole batch, for every leaf of a pytree."""
        return jax.tree.map(lambda share: all_rows(share, self.axis_name), shares)


def all_rows(share: jax.Array, axis_name: str | None) -> jax.Array:
    """Joins the rows held by each device along `axis_name`, in device order."""
    return share if axis_name is None else jax.lax.all_gather(share, axis_name, tiled=True)


def device_share(whole: jax.Array, axis_name: str | None) -> jax.Array:
    if axis_name is None:
        return whole
    shares = whole.reshape(jax.lax.axis_size(axis_name), -1, *whole.shape[1:])
    return shares[jax.lax.axis_index(axis_name)]


def zeros_like(shapes: Any) -> Any:
    return jax.tree.map(lambda array: np.zeros(array.shape, array.dtype), shapes)


class Report(NamedTuple):
    """What a loss returns beside its total."""

    terms: dict[str, jax.Array]  # scalars to log and to check
    batch_stats: Any


class Procedure(abc.ABC):
    """A way to learn a task, as pure functions of a `Learner`.

    Subclasses are frozen dataclasses of settings, with no arrays: equal procedures share one
    compiled step. The hooks run on the host and must keep the learner's structure and shapes.
    """

    _holds_settings = True

    @abc.abstractmethod
    def start_task(self, previous: Any, task: Task) -> Learner:
        """Returns the learner to train, built from `previous`, such as the last task's learner."""

    @abc.abstractmethod
    def optimizer(self) -> optax.GradientTransformation:
        """The optimizer, which starts afresh in each task.

        Its `update` may take `epoch=` and `gradient_norm=`.
        """

    @abc.abstractmethod
    def loss(self, learner: Learner, step: Step) -> tuple[jax.Array, Report]:
        """The loss of the whole batch, equal on all devices. It is differentiated in `params`."""

    def memory_for_steps(self, memory: Any) -> Any:
        """Returns the memory as `loss` gets it. Precompute here what every step would repeat."""
        return memory

    def acts_before(self, epoch: int, task: Task) -> bool:
        """Whether to call `start_epoch` before `epoch`. If not, the state stays on the devices."""
        return False

    def start_epoch(self, learner: Learner, task: Task, epoch: int) -> Learner:
        return learner

    def end_task(self, learner: Learner, task: Task) -> Learner:
        return learner
