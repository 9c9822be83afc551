"""Keeps a frozen backbone's features on disk, each under a digest of its own image.

So a folder that grows, a subset and another split all find what was computed before. Each file
is complete or absent, and jobs can add files at the same time with no lock.
"""

import contextlib
import hashlib
import io
import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np

from spma_jax.system.caches import entry_folder
from spma_jax.system.files import write_whole

logger = logging.getLogger(__name__)

# Raise it when a backbone's arithmetic changes. A file is an .npz of `keys` and `features`, and
# is named by the digest of its content.
_FORMAT_VERSION = 2


class FeatureCache(NamedTuple):
    folder: Path

    @classmethod
    def of(cls, *what: object) -> "FeatureCache":
        """Returns the cache for `what`, whose `repr` identifies the weights and the view."""
        return cls(entry_folder("features", _digest(repr((_FORMAT_VERSION, what)).encode())))

    def read(self, keys: np.ndarray, dim: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the features of sorted, distinct `keys`, and a mask of those that were found."""
        features, found = np.zeros((len(keys), dim), np.float32), np.zeros(len(keys), bool)
        for path in sorted(self.folder.glob("*.npz")):
            with contextlib.suppress(OSError):  # Those rows are computed again.
                content = path.read_bytes()
                if _digest(content) != path.stem:
                    path.unlink()
                    continue
                with np.load(io.BytesIO(content)) as part:
                    stored = part["keys"]
                    rows = np.searchsorted(keys, stored) % len(keys)
                    wanted = keys[rows] == stored
                    if wanted.any():
                        features[rows[wanted]] = part["features"][wanted]
                        found[rows[wanted]] = True
        return features, found

    def add(self, keys: np.ndarray, features: np.ndarray) -> None:
        file = io.BytesIO()
        np.savez(file, keys=keys, features=features)
        content = file.getvalue()
        try:
            write_whole(self.folder / f"{_digest(content)}.npz", content)
        except OSError as error:
            logger.warning(f"{error}. Those features are not cached.")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
