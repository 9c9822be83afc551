"""Runs a network over a data set, in chunks of one fixed size."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from spma_jax.data.dataset import Dataset
from spma_jax.training.allocator import return_freed_memory
from spma_jax.training.devices import Devices
from spma_jax.training.feed import Feed
from spma_jax.training.procedure import Learner, Procedure

_CHUNK_SIZE, _CHUNK_SIZE_OF_LARGE_IMAGES = 128, 16
_LARGE_IMAGE = 100 * 100 * 3
_CHUNKS_IN_FLIGHT = 2

# Takes a hashable owner, a learner and a batch of inputs; returns a pytree of rows.
RowFunction = Callable[[Any, Learner, jax.Array], Any]


def chunk_size(shape: tuple[int, ...]) -> int:
    return _CHUNK_SIZE if math.prod(shape) < _LARGE_IMAGE else _CHUNK_SIZE_OF_LARGE_IMAGES


def predict_rows(method: Procedure, learner: Learner, data: Dataset) -> Any:
    """The method's outputs for all of the data, as NumPy arrays."""
    return map_rows(type(method).predict, method, learner, data, np.arange(len(data.labels)))


def map_rows(
    function: RowFunction,
    owner: Hashable,
    learner: Learner,
    data: Dataset,
    rows: np.ndarray,
    seed: np.uint32 | None = None,
) -> Any:
    """`function`'s outputs for `rows` of the data, as NumPy arrays. `seed` draws the view anew."""
    size = chunk_size(data.inputs.shape[1:])
    padded = np.pad(rows, (0, -len(rows) % size), mode="edge")
    chunks = padded.astype(np.int32).reshape(-1, size)
    learner = jax.device_put(learner)
    outputs: list[Any] = []
    return_freed_memory()
    for chunk, window in zip(chunks, Feed(data, Devices(1)).batches(chunks), strict=True):
        outputs.append(_map_chunk(function, owner, learner, window, chunk, seed))
        # Each chunk in the queue holds its images and scratch space.
        jax.block_until_ready(outputs[-_CHUNKS_IN_FLIGHT:][0])
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(rows)], *jax.device_get(outputs))


def accuracy(scores: np.ndarray, labels: np.ndarray | jax.Array) -> float:
    return float(np.mean(scores.argmax(1) == np.asarray(labels)))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _map_chunk(
    function: RowFunction,
    owner: Hashable,
    learner: Learner,
    data: Dataset,
    rows: jax.Array,
    seed: jax.Array | None,
) -> Any:
    return function(owner, learner, data.load(rows, None if seed is None else jax.random.key(seed)))


@functools.partial(jax.jit, static_argnums=0)
def fresh_variables(network: Any, data: Dataset, seed: Any) -> Any:
    """Initialises a Flax module on the first row."""
    return network.init(jax.random.key(seed), data.load(jnp.arange(1)))
