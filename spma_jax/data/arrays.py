"""Labelled arrays on the host, as every source delivers them."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from spma_jax.config.fields import share_of
from spma_jax.errors import UsageError


@dataclass(frozen=True, eq=False)
class StoredImages:
    """Some rows of a uint8 NHWC array. Indexing picks rows, and only `np.asarray` reads them."""

    # Called for each read, since an open memory map's pages would count as the process's memory.
    open: Callable[[], np.ndarray]
    rows: np.ndarray
    image_shape: tuple[int, ...]

    @classmethod
    def of(cls, open_array: Callable[[], np.ndarray]) -> "StoredImages":
        count, *image_shape = open_array().shape
        return cls(open_array, np.arange(count), tuple(image_shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), *self.image_shape)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: np.ndarray | slice) -> "StoredImages":
        return replace(self, rows=self.rows[rows])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.open()[self.rows], dtype)


_ROWS_HASHED_AT_ONCE = 1024


@dataclass(frozen=True)
class Split:
    inputs: np.ndarray | StoredImages  # uint8 NHWC images, or float32 feature rows
    labels: np.ndarray  # int32 indices into the class names
    paths: np.ndarray | None = None  # of the rows' files, if they have any

    def take(self, rows: np.ndarray) -> "Split":
        paths = None if self.paths is None else self.paths[rows]
        return Split(self.inputs[rows], self.labels[rows], paths)

    def capped(self, per_class: int) -> "Split":
        """Keeps the first `per_class` rows of each class; 0 keeps all."""
        return self.take(first_per_class(self.labels, per_class)) if per_class else self


@dataclass(frozen=True)
class Domain:
    """The training and test data of one input distribution."""

    train: Split
    test: Split
    class_names: tuple[str, ...]
    test_origin: str = "test"  # or "held-out" from the training images, or those "training" images
    float_range: tuple[float, ...] = ()  # black and white, as found in files of floats
    margin: int = 0  # that its photos were given as they were decoded

    def scorable(self) -> "Domain":
        """With nothing held out, a run can only be scored on what it learns from."""
        return (
            self
            if len(self.test.labels)
            else replace(self, test=self.train, test_origin="training")
        )

    def describe(self) -> dict[str, Any]:
        """Each class's number of training images, and the size and origin of the test set."""
        counts = np.bincount(self.train.labels, minlength=len(self.class_names)).tolist()
        return {"image_counts": counts, "scored_on": [[len(self.test.labels), self.test_origin]]}

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.train.inputs.shape[1:]

    @property
    def first_inputs(self) -> Any:
        return self.train.inputs

    def matched_to(self, names: tuple[str, ...], origin: str, owner: str) -> "Domain":
        """Relabels the data with indices into `names`. Errors say that `owner` has those names."""
        if strangers := [name for name in self.class_names if name not in names]:
            raise UsageError(f"{origin} has the classes {strangers[:10]}, which {owner} lacks")
        places = np.array([names.index(name) for name in self.class_names], np.int32)
        train, test = (replace(s, labels=places[s.labels]) for s in (self.train, self.test))
        return replace(self, train=train, test=test, class_names=names)

    def capped(self, train_per_class: int, test_per_class: int) -> "Domain":
        train, test = self.train.capped(train_per_class), self.test.capped(test_per_class)
        return replace(self, train=train, test=test)


def first_per_class(
    labels: np.ndarray, count: int | np.ndarray, rng: np.random.RandomState | None = None
) -> np.ndarray:
    """Sorted indices of the first `count` rows of each class, after a shuffle if `rng` is given.

    An array `count` holds one number for each label value.
    """
    order = np.arange(len(labels)) if rng is None else rng.permutation(len(labels))
    limit = count[labels[order]] if isinstance(count, np.ndarray) else count
    return np.sort(order[places_in_class(labels[order]) < limit])


def sample_per_class(labels: np.ndarray, count: int | np.ndarray) -> np.ndarray:
    """The rows that a score is measured on: a random sample, and the same one in every run.

    A class's first rows would be no fair sample, since files that sort together are often alike.
    """
    return first_per_class(labels, count, np.random.RandomState(0))


def places_in_class(labels: np.ndarray) -> np.ndarray:
    """For each row, how many rows before it have the same label."""
    order = np.argsort(labels, kind="stable")
    return np.argsort(order) - np.searchsorted(labels[order], labels)


def share_per_class(labels: np.ndarray, share: float, rng: np.random.RandomState) -> np.ndarray:
    """Sorted indices of a random share of each class, rounded down."""
    counts = np.array([share_of(count, share) for count in np.bincount(labels).tolist()])
    return first_per_class(labels, counts, rng)


def fingerprint(*domains: Domain) -> str:
    """Returns a digest of the inputs and labels that is independent of their file format."""
    digest = hashlib.sha256()
    for split in (split for domain in domains for split in (domain.train, domain.test)):
        digest.update(repr(split.inputs.shape).encode())
        for start in range(0, len(split.inputs), _ROWS_HASHED_AT_ONCE):
            rows = split.inputs[start : start + _ROWS_HASHED_AT_ONCE]
            digest.update(np.ascontiguousarray(rows).data)
        digest.update(np.ascontiguousarray(split.labels).data)
    return f"sha256:{digest.hexdigest()}"
