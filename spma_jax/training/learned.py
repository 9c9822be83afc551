"""Which examples a model has learned: a digest of each, with its label."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from spma_jax.data.feature_cache import content_keys
from spma_jax.training import checkpoints

_BYTES = 16


class Learned(NamedTuple):
    """Labelled examples, each known by a digest of its stored input, before any backbone."""

    digests: np.ndarray  # (n, 16) uint8
    labels: np.ndarray  # (n,) int32 indices into the model's classes

    @classmethod
    def of(cls, inputs: Any, labels: Any) -> "Learned":
        """Returns one entry for each input, in their order."""
        packed = bytearray.fromhex(content_keys(inputs).tobytes().decode())
        digests = np.frombuffer(packed, np.uint8).reshape(-1, _BYTES)
        return cls(digests, np.asarray(labels, np.int32))

    @property
    def keys(self) -> np.ndarray:
        """The digests as (n,) strings of bytes, which NumPy can sort and search."""
        return np.ascontiguousarray(self.digests).view(f"S{_BYTES}")[:, 0]

    def take(self, rows: np.ndarray) -> "Learned":
        return Learned(self.digests[rows], self.labels[rows])

    def plus(self, *others: "Learned") -> "Learned":
        """Returns these entries, followed by those of `others`."""
        return Learned(*map(np.concatenate, zip(self, *others, strict=True)))


def write_learned(model_folder: Path, learned: Learned) -> None:
    """Saves the record beside a model's checkpoints. Every host must call it."""
    checkpoints.save(learned_folder(model_folder), 0, learned._asdict())


def read_learned(model_folder: Path) -> Learned | None:
    """Returns the record beside a model's checkpoints, or None for a model of format 1.

    Raises:
      DamagedError: if the record is there, but cannot be read.
    """
    saved = checkpoints.latest(learned_folder(model_folder))
    return None if saved is None else Learned(**saved.arrays)


def learned_folder(model_folder: Path) -> Path:
    return model_folder.with_name(f"{model_folder.name}-learned")
