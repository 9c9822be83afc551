"""Labelled arrays on the host, as every source delivers them."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from spma_jax.settings.fields import share_of
from spma_jax.system.errors import UsageError


@dataclass(frozen=True, eq=False)
class StoredImages:
    """A lazy selection of an array's rows. Indexing picks rows, and `np.asarray` reads them."""

    # Called for each read, since an open memory map's pages would count as the process's memory.
    open: Callable[[], "Inputs"]
    rows: np.ndarray
    image_shape: tuple[int, ...]

    @classmethod
    def of(cls, open_array: Callable[[], "Inputs"]) -> "StoredImages":
        count, *image_shape = open_array().shape
        return cls(open_array, np.arange(count), tuple(image_shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), *self.image_shape)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: np.ndarray | slice) -> "StoredImages":
        return replace(self, rows=self.rows[rows])

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.open()[self.rows], dtype)


Inputs = np.ndarray | StoredImages  # uint8 NHWC images, float32 feature rows, or int32 tokens

_VALUES_AT_ONCE, _VALUES_IN_CACHE = 2**22, 2**17


@dataclass(frozen=True)
class Split:
    inputs: Inputs
    labels: np.ndarray  # int32 indices into the class names
    paths: np.ndarray | None = None  # of the rows' files, if they have any
    digests: np.ndarray | None = None  # `row_digests` of the inputs, before any backbone
    weights: np.ndarray | None = None  # as so many copies of each row, if they are not all 1
    texts: np.ndarray | None = None  # of which the inputs are the tokens

    @classmethod
    def of_all(cls, parts: Sequence["Split"]) -> "Split":
        """Returns the inputs, labels, digests and weights of digested splits, in one."""
        columns = zip(*((part.inputs, part.labels, part.digests) for part in parts), strict=True)
        inputs, labels, digests = map(np.concatenate, columns)
        return cls(inputs, labels, digests=digests, weights=joined_weights(parts))

    def digested(self) -> "Split":
        return replace(self, digests=row_digests(self.inputs))

    def take(self, rows: np.ndarray | slice) -> "Split":
        """Returns those rows. A memory-mapped file's rows are selected without being read."""
        inputs = self.inputs
        if isinstance(inputs, np.memmap):
            inputs = StoredImages.of(lambda: self.inputs)
        columns = (None if column is None else column[rows] for column in self._optional_columns)
        return Split(inputs[rows], self.labels[rows], *columns)

    @property
    def _optional_columns(self) -> tuple[np.ndarray | None, ...]:
        return self.paths, self.digests, self.weights, self.texts

    def capped(self, per_class: int, seed: int | None = None) -> "Split":
        """Keeps `per_class` rows of each class, in order: the first, or a draw by `seed`.

        0 keeps all.
        """
        if not per_class:
            return self
        rng = None if seed is None else np.random.RandomState(seed)
        rows = first_per_class(self.labels, per_class, rng)
        return self if len(rows) == len(self.labels) else self.take(rows)

    def divided(self, rows: np.ndarray) -> tuple["Split", "Split"]:
        """Returns the other rows, and then `rows`. `joined` reunites the two without a copy."""
        if not len(rows):
            return self, self.take(rows)
        others = np.delete(np.arange(len(self.labels)), rows)
        ordered = self.take(np.concatenate([others, rows]))
        return ordered.take(slice(len(others))), ordered.take(slice(len(others), None))

    def joined(self, other: "Split") -> "Split":
        """Returns these rows, followed by the other split's."""
        pairs = zip(self._optional_columns, other._optional_columns, strict=True)
        columns = (None if a is None or b is None else np.concatenate([a, b]) for a, b in pairs)
        labels = np.concatenate([self.labels, other.labels])
        return Split(_joined(self.inputs, other.inputs), labels, *columns)


@dataclass(frozen=True)
class Domain:
    """The training and test data of one input distribution."""

    train: Split
    test: Split
    class_names: tuple[str, ...]
    test_origin: str = "test"  # or "held-out" from the training images, or those "training" images
    float_range: tuple[float, ...] = ()  # black and white, as found in files of floats
    margin: int = 0  # that its photos were given as they were decoded
    is_reserve: bool = False  # The test rows are held out only for methods that train a network.
    train_cap: int = 0  # the most rows of a class that `rejoined` may give; 0 for no limit

    def rejoined(self) -> "Domain":
        """Returns the domain with its reserve after the training rows, and no test set."""
        if not self.is_reserve:
            return self
        whole = self.train.joined(self.test).capped(self.train_cap)
        return replace(self, train=whole, test=whole.take(np.arange(0)), is_reserve=False)

    def scorable(self) -> "Domain":
        """Returns the domain, with its training set as the test set if it has none."""
        if len(self.test.labels):
            return self
        return replace(self, test=self.train, test_origin="training", is_reserve=False)

    def describe(self) -> dict[str, Any]:
        """Returns each class's number of training images, and the test set's size and origin."""
        counts = np.bincount(self.train.labels, minlength=len(self.class_names)).tolist()
        return {"image_counts": counts, "scored_on": [[len(self.test.labels), self.test_origin]]}

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.train.inputs.shape[1:]

    @property
    def first_inputs(self) -> Inputs:
        return self.train.inputs

    def matched_to(self, names: tuple[str, ...], origin: str, owner: str) -> "Domain":
        """Relabels the data with indices into `names`. Errors say that `owner` has those names."""
        index = {name: label for label, name in enumerate(names)}
        if lacking := [name for name in self.class_names if name not in index]:
            raise UsageError(
                f"{origin} has the classes {lacking[:10]}, which {owner} lacks. Check their "
                "spelling, or leave them out."
            )
        new_labels = np.array([index[name] for name in self.class_names], np.int32)
        train, test = (replace(s, labels=new_labels[s.labels]) for s in (self.train, self.test))
        return replace(self, train=train, test=test, class_names=names)


def _joined(first: Inputs, second: Inputs) -> Inputs:
    """Concatenates inputs. Rows of one store, or the two ends of one array, are not copied."""
    if isinstance(first, StoredImages) and isinstance(second, StoredImages):
        if first.open is second.open:
            return replace(first, rows=np.concatenate([first.rows, second.rows]))
    elif isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        whole = first.base
        if isinstance(whole, np.ndarray) and whole.ndim:
            halves = whole[: len(first)], whole[len(first) :]
            pairs = zip(halves, (first, second), strict=True)
            if all(half.__array_interface__ == given.__array_interface__ for half, given in pairs):
                return whole
    return np.concatenate([first, second])


def first_per_class(
    labels: np.ndarray, count: int | np.ndarray, rng: np.random.RandomState | None = None
) -> np.ndarray:
    """Returns the sorted indices of each class's first `count` rows, after any shuffle by `rng`.

    An array `count` holds one number for each label value.
    """
    order = np.arange(len(labels)) if rng is None else rng.permutation(len(labels))
    limit = count[labels[order]] if isinstance(count, np.ndarray) else count
    return np.sort(order[places_in_class(labels[order]) < limit])


def sample_per_class(labels: np.ndarray, count: int | np.ndarray) -> np.ndarray:
    """Returns the sorted indices of `count` random rows of each class, the same in every run.

    A class's first rows would be no fair sample, since files that sort together are often alike.
    """
    return first_per_class(labels, count, np.random.RandomState(0))


def places_in_class(labels: np.ndarray) -> np.ndarray:
    """Returns each row's rank in its class: how many earlier rows have the same label."""
    order = np.argsort(labels, kind="stable")
    places = np.empty_like(order)
    places[order] = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    return places


def share_per_class(labels: np.ndarray, share: float, rng: np.random.RandomState) -> np.ndarray:
    """Returns the sorted indices of a random share of each class, rounded down."""
    counts = np.array([share_of(count, share) for count in np.bincount(labels).tolist()])
    return first_per_class(labels, counts, rng)


def row_digests(inputs: Inputs) -> np.ndarray:
    """Returns a 128-bit digest of each stored row. Rows of equal values have equal digests."""
    found = [np.zeros(0, "S16")]
    for part in chunks(inputs, values=_VALUES_IN_CACHE):
        rows = np.add(part, part.dtype.type(0), order="C")  # -0.0 + 0 is 0.0
        content, size = memoryview(rows).cast("B"), rows[0].nbytes
        each = [
            hashlib.sha256(content[at : at + size]).digest() for at in range(0, rows.nbytes, size)
        ]
        found.append(np.frombuffer(b"".join(each), "S16")[::2])
    return np.concatenate(found)


def digest_keys(digests: np.ndarray) -> np.ndarray:
    """Returns the first 64 bits of each digest. They are in the same order, and quicker to sort."""
    return np.ascontiguousarray(digests, "S16").view(">u8")[::2].astype(np.uint64)


def joined_weights(parts: Sequence[Any]) -> np.ndarray | None:
    """Returns the `weights` of all parts, with 1 for each label of a part that has none."""
    if all(part.weights is None for part in parts):
        return None
    each = [np.ones(len(p.labels), np.float32) if p.weights is None else p.weights for p in parts]
    return np.concatenate(each)


def chunks(
    inputs: Inputs, dtype: type | None = None, values: int = _VALUES_AT_ONCE
) -> Iterator[np.ndarray]:
    """Yields the rows in order, as arrays that are small enough to hold in memory."""
    size = max(values // (math.prod(inputs.shape[1:]) or 1), 1)
    for start in range(0, len(inputs), size):
        yield np.asarray(inputs[start : start + size], dtype)


def fingerprint(*domains: Domain) -> str:
    """Returns a digest of the inputs and labels that is independent of their file format."""
    digest = hashlib.sha256()
    for split in (split for domain in domains for split in (domain.train, domain.test)):
        digest.update(repr(split.inputs.shape).encode())
        for rows in chunks(split.inputs):
            digest.update(np.ascontiguousarray(rows).data)
        digest.update(np.ascontiguousarray(split.labels).data)
    return f"sha256:{digest.hexdigest()}"
