"""Runs a network over a data set, in chunks of one fixed size that all devices share."""

import abc
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from spma_jax.data.dataset import Dataset
from spma_jax.system.errors import DivergedError
from spma_jax.training.devices import Devices
from spma_jax.training.feed import Feed
from spma_jax.training.procedure import Learner, all_rows, device_share
from spma_jax.training.programs import compiled, jitted

# The most rows, and pixels, in one device's share of a chunk. A CPU's should fit its cache.
_CPU_SHARE, _ACCELERATOR_SHARE = (64, 2**18), (512, 2**23)
_CHUNKS_IN_FLIGHT = 2
_SCORES_AT_ONCE = 2**23

# Takes a hashable owner, a learner and a batch of inputs; returns a pytree of rows.
RowFunction = Callable[[Any, Learner, jax.Array], Any]


def chunk_size(shape: tuple[int, ...]) -> int:
    """Returns how many inputs of `shape` all devices together process at once."""
    rows, pixels = _CPU_SHARE if jax.default_backend() == "cpu" else _ACCELERATOR_SHARE
    return Devices.all().size * min(rows, max(pixels // math.prod(shape[:-1]), 1))


class Predictor(abc.ABC):
    """The interface through which `deploy` loads and runs a method's models. Must be hashable."""

    _holds_settings = True

    @abc.abstractmethod
    def features(self, model: Learner, inputs: jax.Array) -> jax.Array:
        """The (n, d) features that `scores` classifies."""

    @abc.abstractmethod
    def scores(self, model: Learner, inputs: jax.Array) -> jax.Array:
        """(n, classes) scores. Higher is better, and a class not yet learned gets -inf."""

    def familiarity(self, model: Learner, inputs: jax.Array) -> jax.Array:
        """(n, classes) values, all of which are low for an input of no known class."""
        return self.scores(model, inputs)

    @property
    def measures_familiarity(self) -> bool:
        """False if that is only the scores, and so needs no pass of its own."""
        return False

    def after_removal(self, model: Learner) -> Learner:
        """The model without any trace that it can lose of classes whose own entries are gone."""
        return model

    def drawn_scores(self, model: Learner) -> tuple[np.ndarray, np.ndarray] | None:
        """The scores and labels of made-up examples, if a change can alter the scores' scale."""
        return None

    def memory_size(self) -> int:
        """How many values the classifier stores beside its network and any examples."""
        return 0

    @abc.abstractmethod
    def blank_model(self, row: Dataset, stored_examples: int) -> Learner:
        """Returns a placeholder to load a model into, sized for `row` and `stored_examples`."""


class TrainedModel(NamedTuple):
    """A trained model and its description, from which an update starts."""

    predictor: Predictor
    learner: Learner
    class_names: tuple[str, ...]
    input_shape: tuple[int, ...]
    stored_examples: int


def map_rows(
    function: RowFunction,
    owner: Hashable,
    learner: Learner,
    data: Dataset,
    rows: np.ndarray,
    seed: np.uint32 | None = None,
    *,
    mirrored: bool = False,
) -> Any:
    """Returns `function`'s outputs for `rows` of the data, in NumPy. Every host must call it.

    `seed` seeds the augmentation, and `mirrored` flips each image horizontally after it.
    """
    devices, size = Devices.all(), chunk_size(data.inputs.shape[1:])
    chunks = np.pad(rows, (0, -len(rows) % size), mode="edge").astype(np.int32).reshape(-1, size)
    # Compiled apart, so that data of another length or view does not compile the network again.
    load = compiled(_load, devices, mirrored)
    apply = compiled(_apply, devices, function, owner)
    learner, seed = devices.place((learner, seed))
    outputs: list[Any] = []
    windows = Feed(data, devices, read_once=True).batches(chunks)
    for chunk, window in zip(chunks, windows, strict=True):
        outputs.append(apply(learner, load(window, devices.place(chunk), seed)))
        if len(outputs) > _CHUNKS_IN_FLIGHT:  # Each chunk in the queue holds its images.
            jax.block_until_ready(outputs[-1 - _CHUNKS_IN_FLIGHT])
    parts = jax.device_get(devices.single_copy(outputs))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(rows)], *parts)


def guesses(
    predictor: Predictor, model: Learner, data: Dataset, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each row's best class, and how many of its scores are finite."""
    return map_rows(_guesses, predictor, model, data, rows)


def _guesses(predictor: Predictor, model: Learner, inputs: jax.Array) -> tuple[jax.Array, ...]:
    scores = predictor.scores(model, inputs)
    return scores.argmax(1), jnp.isfinite(scores).sum(1)


def blocks_to_score(count: int, classes: int) -> list[np.ndarray]:
    """Cuts the indices of `count` rows into blocks whose scores easily fit in memory."""
    size = max(_SCORES_AT_ONCE // classes, 1)
    return np.split(np.arange(count), range(size, count, size))


def require_several_classes(guessed: np.ndarray, labels: np.ndarray, title: str) -> None:
    """Fails a classifier that gives one answer to examples of different classes."""
    if len(np.unique(guessed)) == 1 < len(np.unique(labels)):
        raise DivergedError(
            f"{title} predicts one class for all {len(labels):,} examples. Try more epochs, or "
            "another learning rate."
        )


def accuracy(scores: np.ndarray, labels: np.ndarray | jax.Array) -> float:
    return float(np.mean(scores.argmax(1) == np.asarray(labels)))


def _load(
    mirrored: bool, axis_name: str | None, data: Dataset, rows: jax.Array, seed: jax.Array | None
) -> jax.Array:
    key = None if seed is None else jax.random.key(seed)
    inputs = data.load(device_share(rows, axis_name), key)
    return jnp.flip(inputs, 2) if mirrored else inputs


def _apply(
    function: RowFunction, owner: Hashable, axis_name: str | None, learner: Learner, inputs: Any
) -> Any:
    return jax.tree.map(lambda share: all_rows(share, axis_name), function(owner, learner, inputs))


def fresh_variables(network: Any, data: Dataset, seed: Any) -> Any:
    """Initialises a Flax module on the first row."""
    return jitted(_initialised, network)(data, seed)


def variable_shapes(network: Any, data: Dataset) -> Any:
    return jax.eval_shape(functools.partial(_initialised, network), data, 0)


def _initialised(network: Any, data: Dataset, seed: Any) -> Any:
    return network.init(jax.random.key(seed), data.load(jnp.arange(1)))
