"""Runs a network over a data set, in chunks of one fixed size that all devices share."""

import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from spma_jax.data.dataset import Dataset
from spma_jax.networks.architectures import Network, can_fold, row_scale_of, with_folded_norms
from spma_jax.training.devices import Devices
from spma_jax.training.feed import Feed
from spma_jax.training.programs import Function, compiled, jitted
from spma_jax.training.task import all_rows, device_share

# The most rows, and pixels, in one device's share of a chunk. A CPU's should fit its cache.
_CPU_SHARE, _ACCELERATOR_SHARE = (64, 2**18), (512, 2**23)
_FEATURE_ROWS = 256  # on a CPU, where the calls would otherwise take longer than the work
_CHUNKS_IN_FLIGHT = 2


def chunk_size(shape: tuple[int, ...]) -> int:
    """Returns how many inputs of `shape` all devices together process at once."""
    rows, pixels = _CPU_SHARE if jax.default_backend() == "cpu" else _ACCELERATOR_SHARE
    rows = rows if len(shape) > 1 else max(rows, _FEATURE_ROWS)
    return Devices.all().size * min(rows, max(pixels // math.prod(shape[:-1]), 1))


def map_features(
    function: Function,
    settings: tuple[Hashable, ...],
    arrays: object,
    network: Network | None,
    data: Dataset,
    rows: np.ndarray | None = None,
    seed: np.uint32 | None = None,
    *,
    mirrored: bool = False,
) -> Any:
    """Returns `function(*settings, arrays, features)` in NumPy. Every host must call it.

    With no `network`, the features are its inputs. `rows` of the data are by default all. `seed`
    seeds the augmentation, and `mirrored` then flips each image.
    """
    devices, size = Devices.all(), chunk_size(data.inputs.shape[1:])
    rows = np.arange(len(data.inputs)) if rows is None else rows
    chunks = np.pad(rows, (0, -len(rows) % size), mode="edge").astype(np.int32).reshape(-1, size)
    # Compiled apart, so that the network compiles once for all data, views and functions.
    load, embed = compiled(_load, devices, mirrored), compiled(_embed, devices)
    apply = compiled(_apply, devices, function, *settings)
    network, seed = devices.place((network and for_features(network), seed))
    if len(chunks) > 1 or devices.size > 1:  # For a single call, JAX copies only what it reads.
        arrays = devices.place(arrays)
    outputs = []
    windows = Feed(data, devices, read_once=True).batches(chunks)
    for chunk, window in zip(chunks, windows, strict=True):
        inputs = load(window, devices.place(chunk), seed)
        outputs.append(apply(arrays, embed(network, inputs) if network else inputs))
        if len(outputs) > _CHUNKS_IN_FLIGHT:  # Each chunk in the queue holds its images.
            jax.block_until_ready(outputs[-1 - _CHUNKS_IN_FLIGHT])
    parts = jax.device_get(devices.single_copy(outputs))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(rows)], *parts)


def features_of(
    network: Network | None,
    data: Dataset,
    rows: np.ndarray | None = None,
    seed: np.uint32 | None = None,
    *,
    mirrored: bool = False,
) -> np.ndarray:
    """Returns the features that `map_features` would give to its function."""
    if network and (scale := row_scale_of(network)) is not None:  # It needs no device.
        inputs = data.inputs if data.is_streamed else np.asarray(data.inputs)
        return scale(np.array(inputs) if rows is None else np.asarray(inputs[rows]))
    return map_features(_as_they_are, (), None, network, data, rows, seed, mirrored=mirrored)


def for_features(network: Network) -> Network:
    """Returns a network that only gives the same features, as fast as it can."""
    headless = network.replace(params={"network": network.params["network"]})
    return jitted(with_folded_norms)(headless) if can_fold(network) else headless


def _load(
    mirrored: bool, axis_name: str | None, data: Dataset, rows: jax.Array, seed: jax.Array | None
) -> jax.Array:
    key = None if seed is None else jax.random.key(seed)
    inputs = data.load(device_share(rows, axis_name), key)
    return jnp.flip(inputs, 2) if mirrored else inputs


def _embed(axis_name: str | None, network: Network, inputs: jax.Array) -> jax.Array:
    return network.features(inputs)


def _apply(function: Function, *arguments: Any) -> object:
    *settings, axis_name, arrays, features = arguments
    return all_rows(function(*settings, arrays, features), axis_name)


def _as_they_are(_: None, features: jax.Array) -> jax.Array:
    return features
