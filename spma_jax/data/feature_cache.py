"""Keeps a frozen backbone's features on disk, each under a digest of its own image.

So a folder that grows, a subset and another split all find what was computed before. Each file
is complete or absent, and jobs can add files at the same time with no lock.
"""

import hashlib
import io
import logging
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from spma_jax.config.caches import cache_folder
from spma_jax.files import write_whole

logger = logging.getLogger(__name__)

# Raise it when a backbone's arithmetic changes. A file is an .npz of `keys` and `features`.
_FORMAT_VERSION = 1
_ROWS_READ_AT_ONCE = 256


def content_keys(inputs: Any) -> np.ndarray:
    """A digest of each stored input."""
    starts = range(0, len(inputs), _ROWS_READ_AT_ONCE)
    parts = (np.ascontiguousarray(inputs[start : start + _ROWS_READ_AT_ONCE]) for start in starts)
    return np.array([_digest(row.data) for part in parts for row in part], "S32")


class FeatureCache(NamedTuple):
    folder: Path

    @classmethod
    def of(cls, *what: Any) -> "FeatureCache":
        """`what` names the weights and the view, by its `repr`."""
        return cls(cache_folder("features") / _digest(repr((_FORMAT_VERSION, what)).encode()))

    def read(self, keys: np.ndarray, dim: int) -> tuple[np.ndarray, np.ndarray]:
        """The features of sorted, distinct `keys`, and a mask of those that were found."""
        features, found = np.zeros((len(keys), dim), np.float32), np.zeros(len(keys), bool)
        for path in sorted(self.folder.glob("*.npz")):
            try:
                with path.open("rb") as file, np.load(file) as part:
                    places = np.searchsorted(keys, stored := part["keys"]) % len(keys)
                    if (wanted := keys[places] == stored).any():
                        features[places[wanted]] = part["features"][wanted]
                        found[places[wanted]] = True
            except (zipfile.BadZipFile, OSError, ValueError, KeyError, EOFError):
                continue  # The archive's checksum finds damage, and those rows are computed again.
        return features, found

    def add(self, keys: np.ndarray, features: np.ndarray) -> None:
        np.savez(content := io.BytesIO(), keys=keys, features=features)
        try:
            write_whole(self.folder / f"{_digest(keys.tobytes())}.npz", content.getvalue())
        except OSError as error:
            logger.warning(f"{error}. Those features are not cached.")


def _digest(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
