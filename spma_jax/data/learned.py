"""Which examples a model has learned: a digest of each, with its label."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from spma_jax.data.arrays import Split

PREFIX = "learned."  # of the arrays that hold the record, in a checkpoint or a model


class Learned(NamedTuple):
    digests: np.ndarray  # as `row_digests` gives them, of the inputs before any backbone
    labels: np.ndarray  # indices into the model's classes

    @classmethod
    def of(cls, *parts: "Split | Learned") -> "Learned":
        """Returns the examples of digested splits, or of other records."""
        digests = np.concatenate([np.asarray(part.digests) for part in parts])
        return cls(digests, np.concatenate([part.labels for part in parts]).astype(np.int32))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Learned | None":
        if (digests := arrays.get(f"{PREFIX}digests")) is None:
            return None
        keys = np.ascontiguousarray(digests).view(f"S{digests.shape[1]}")[:, 0]
        return cls(keys, arrays[f"{PREFIX}labels"])

    def as_arrays(self) -> dict[str, np.ndarray]:
        as_bytes = np.ascontiguousarray(self.digests)[:, None].view(np.uint8)
        return {f"{PREFIX}digests": as_bytes, f"{PREFIX}labels": self.labels}

    def take(self, rows: np.ndarray) -> "Learned":
        return Learned(self.digests[rows], self.labels[rows])

    def has(self, split: Split) -> np.ndarray:
        """Returns a mask of the digested split's examples that were learned, under any label."""
        return np.isin(np.asarray(split.digests), self.digests)

    def has_as_labelled(self, split: Split) -> np.ndarray:
        """Returns a mask of the split's examples that were learned under their present label."""
        both = Learned.of(self, split)
        pairs = np.unique(both.digests, return_inverse=True)[1] * 2**32 + both.labels
        return np.isin(pairs[len(self.labels) :], pairs[: len(self.labels)])
