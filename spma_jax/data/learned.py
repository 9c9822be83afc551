"""Which examples a model has learned: a digest of each, with its label and any weight."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from spma_jax.data.arrays import Split, digest_keys, joined_weights, places_in_class

PREFIX = "learned."  # of the arrays that hold the record, in a checkpoint or a model


class Learned(NamedTuple):
    digests: np.ndarray  # as `row_digests` gives them, of the inputs before any backbone
    labels: np.ndarray  # indices into the model's classes
    weights: np.ndarray | None = None  # unless all are 1

    @classmethod
    def of(cls, *parts: "Split | Learned") -> "Learned":
        """Returns the examples of digested splits, or of other records."""
        digests = np.concatenate([np.asarray(part.digests) for part in parts])
        labels = np.concatenate([part.labels for part in parts]).astype(np.int32)
        return cls(digests, labels, joined_weights(parts))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Learned | None":
        if (digests := arrays.get(f"{PREFIX}digests")) is None:
            return None
        keys = np.ascontiguousarray(digests).view(f"S{digests.shape[1]}")[:, 0]
        return cls(keys, arrays[f"{PREFIX}labels"], arrays.get(f"{PREFIX}weights"))

    def as_arrays(self) -> dict[str, np.ndarray]:
        as_bytes = np.ascontiguousarray(self.digests)[:, None].view(np.uint8)
        arrays: dict[str, np.ndarray | None] = {
            "digests": as_bytes,
            "labels": self.labels.astype(np.int32),
            "weights": self.weights,
        }
        return {PREFIX + name: array for name, array in arrays.items() if array is not None}

    def take(self, rows: np.ndarray) -> "Learned":
        return Learned(
            self.digests[rows],
            self.labels[rows],
            None if self.weights is None else self.weights[rows],
        )

    def has(self, split: "Split | Learned") -> np.ndarray:
        """Returns a mask of the digested split's examples that were learned, under any label."""
        return np.isin(digest_keys(np.asarray(split.digests)), digest_keys(self.digests))

    def label_of(self, digest: bytes) -> int:
        return int(self.labels[self.digests == digest][0])

    def weight_of(self, split: Split) -> np.ndarray:
        """Returns the weight at which each example was learned, in all its copies together."""
        groups = np.unique(Learned.of(self, split).digests, return_inverse=True)[1]
        own, theirs = np.split(groups, [len(self.labels)])
        return np.bincount(own, self.weights, groups.max() + 1)[theirs].astype(np.float32)

    def has_as_labelled(self, split: "Split | Learned") -> np.ndarray:
        """Returns a mask of the split's examples that were learned under their present label."""
        own, theirs = self._pairs(split)
        return np.isin(theirs, own)

    def latest_copies(self, split: Split) -> np.ndarray:
        """Returns a mask of its own entries: of each labelled example, as many as the split has."""
        own, theirs = self._pairs(split)
        theirs = np.sort(theirs)
        copies = np.searchsorted(theirs, own, "right") - np.searchsorted(theirs, own)
        return places_in_class(own[::-1])[::-1] < copies

    def _pairs(self, split: "Split | Learned") -> list[np.ndarray]:
        """Returns a number for each digest with its label, for itself and for the split."""
        both = Learned.of(self, split)
        pairs = np.unique(both.digests, return_inverse=True)[1] * 2**32 + both.labels
        return np.split(pairs, [len(self.labels)])
