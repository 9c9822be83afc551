"""The training step, compiled by jit for one device and by pmap for several."""

import abc
import functools
from typing import Any, NamedTuple, cast

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from spma_jax.data.dataset import Dataset
from spma_jax.networks.architectures import Params
from spma_jax.networks.frozen import with_frozen, without_frozen
from spma_jax.settings.fields import Section
from spma_jax.system.trees import Tree
from spma_jax.training.devices import Devices
from spma_jax.training.programs import Program, compiled
from spma_jax.training.task import Step, device_share

Terms = dict[str, jax.Array]  # scalars by name
_Packed = tuple[jax.Array, list[jax.Array]]


class Objective(Section, abc.ABC):
    """What a phase minimises, and how. It holds no arrays, and equal ones share a compiled step."""

    @abc.abstractmethod
    def optimizer(self) -> optax.GradientTransformation:
        """Returns the optimizer. Its `update` may take `epoch=` and `gradient_norm=`."""

    @abc.abstractmethod
    def gradients(
        self, params: Params, batch_stats: Params, constants: Any, step: Step
    ) -> tuple[Params, Terms, Params]:
        """Returns the whole batch's gradients, its terms with their "total", and new statistics."""


class Carry(NamedTuple):
    """What a step changes. Its buffers are donated to the next step."""

    params: Params
    batch_stats: Params
    optimizer: optax.OptState


class Position(NamedTuple):
    """A step's batch and place in its task. A dispatch stacks its steps along a first axis."""

    batch: chex.Array  # rows of the data; -1 pads, and a batch of only padding changes nothing
    step: chex.Array  # from 0
    epoch: chex.Array
    task_seed: chex.Array


def step_keys(task_seed: chex.Array, step: chex.Array) -> tuple[jax.Array, jax.Array]:
    """Returns this step's augmentation key, and the task's key, which is equal in every step."""
    view_key, task_key = jax.random.split(jax.random.key(task_seed))
    return jax.random.fold_in(view_key, step), task_key


def train_step(
    objective: Objective,
    axis_name: str | None,
    carry: Carry,
    constants: object,
    at: Position,
    data: Dataset,
    frozen: Params | None = None,
) -> tuple[Carry, Terms]:
    rows = jnp.where(at.batch >= 0, at.batch, at.batch[0])
    view_key, task_key = step_keys(at.task_seed, at.step)
    step = Step(
        # XLA would otherwise repeat the augmentation's last part in each of its readers.
        inputs=jax.lax.optimization_barrier(data.load(device_share(rows, axis_name), view_key)),
        labels=data.labels[rows],
        mask=at.batch >= 0,
        index=at.step,
        epoch=at.epoch,
        task_key=task_key,
        axis_name=axis_name,
    )

    batch_stats, constants = with_frozen((carry.batch_stats, constants), frozen)
    gradients, terms, batch_stats = objective.gradients(carry.params, batch_stats, constants, step)
    norm = optax.tree.norm(_with_joined_vectors(gradients))
    update = optax.with_extra_args_support(objective.optimizer()).update
    extras = {"epoch": at.epoch, "gradient_norm": norm}
    updates, optimizer = update(gradients, carry.optimizer, carry.params, **extras)
    params = cast(Params, optax.apply_updates(carry.params, updates))
    return Carry(params, without_frozen(batch_stats), optimizer), terms | {"gradient_norm": norm}


def train_steps(
    objective: Objective,
    axis_name: str | None,
    carry: Carry,
    constants: object,
    positions: Position,
    data: Dataset,
    frozen: Params | None = None,
) -> tuple[Carry, Terms]:
    """Runs the steps of one dispatch. Each returned term has one value for each step."""
    step = functools.partial(
        train_step, objective, axis_name, constants=constants, data=data, frozen=frozen
    )
    if len(positions.step) == 1:
        carry, terms = step(carry, at=jax.tree.map(lambda field: field[0], positions))
        return carry, jax.tree.map(lambda term: jnp.asarray(term)[None], terms)

    def packed_step(before: _Packed, at: Position) -> tuple[_Packed, Terms]:
        after, terms = step(unpack(before, carry), at=at)
        # A loop of fixed length never asks the host whether to go on, and compiles only once.
        return optax.tree.where(at.batch[0] >= 0, pack(after), before), terms

    packed, terms = jax.lax.scan(packed_step, pack(carry), positions)
    return unpack(packed, carry), terms


def compiled_steps(objective: Objective, devices: Devices) -> Program:
    return compiled(train_steps, devices, objective, donates=True)


# cuDNN takes kernels with the output channels first.
_TO_CUDNN, _FROM_CUDNN = (3, 0, 1, 2), (1, 2, 3, 0)


def _is_vector(leaf: jax.Array) -> bool:
    return leaf.ndim == 1 and leaf.dtype == jnp.float32


def _with_joined_vectors(tree: object) -> _Packed:
    leaves = jax.tree.leaves(tree)
    vectors = [jnp.zeros(0, jnp.float32), *filter(_is_vector, leaves)]
    return jnp.concatenate(vectors), [leaf for leaf in leaves if not _is_vector(leaf)]


def pack(tree: object) -> _Packed:
    """Joins the float vectors, and puts kernels in cuDNN's layout, to save a loop's launches."""
    vectors, others = _with_joined_vectors(tree)
    return vectors, [a.transpose(_TO_CUDNN) if a.ndim == 4 else a for a in others]


def unpack(packed: _Packed, like: Tree) -> Tree:
    """Returns a packed pytree in the structure of `like`. XLA fuses the slices into their uses."""
    ends = np.cumsum([leaf.size for leaf in jax.tree.leaves(like) if _is_vector(leaf)], dtype=int)
    vectors = iter(jnp.split(packed[0], ends[:-1]))
    others = (a.transpose(_FROM_CUDNN) if a.ndim == 4 else a for a in packed[1])
    return jax.tree.map(lambda leaf: next(vectors if _is_vector(leaf) else others), like)
