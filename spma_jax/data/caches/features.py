"""Keeps a frozen backbone's features on disk, each under a digest of its own image.

So a folder that grows, a subset and another split all find what was computed before. Each file
is complete or absent, and jobs can add files at the same time with no lock.
"""

import contextlib
import hashlib
import io
import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from spma_jax.system.caches import entry_folder
from spma_jax.system.files import write_whole

logger = logging.getLogger(__name__)

# Raise it when a backbone's arithmetic changes. A file is an .npz of `keys` and `features`, and
# is named by the digest of its content.
_FORMAT_VERSION = 2
_INDEX = "index"  # of all files' keys, so that a look-up opens only those that it needs


class FeatureCache(NamedTuple):
    folder: Path

    @classmethod
    def of(cls, *what: object) -> "FeatureCache":
        """Returns the cache for `what`, whose `repr` identifies the weights and the view."""
        return cls(entry_folder("features", _digest(repr((_FORMAT_VERSION, what)).encode())))

    def read(self, keys: np.ndarray, dim: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the features of sorted, distinct `keys`, and a mask of those that were found."""
        features, found = np.zeros((len(keys), dim), np.float32), np.zeros(len(keys), bool)
        stored, files = self._index()
        for name in np.unique(files[np.isin(stored, keys)]):
            if part := self._opened(name.decode()):
                rows = np.searchsorted(keys, part["keys"]) % len(keys)
                wanted = keys[rows] == part["keys"]
                features[rows[wanted]], found[rows[wanted]] = part["features"][wanted], True
        return features, found

    def add(self, keys: np.ndarray, features: np.ndarray) -> None:
        content = _as_npz(keys=keys, features=features)
        try:
            write_whole(self.folder / f"{_digest(content)}.npz", content)
        except OSError as error:
            logger.warning(f"{error}. Those features are not cached.")

    def _index(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns every key and its file's name, and saves them if the folder has changed."""
        keys, files, path = np.zeros(0, "S16"), np.zeros(0, "S32"), self.folder / _INDEX
        # A zip file has checksums, and many ways to fail.
        with contextlib.suppress(Exception), np.load(io.BytesIO(path.read_bytes())) as saved:
            keys, files = saved["keys"], saved["files"]
        present, indexed = {file.stem for file in self.folder.glob("*.npz")}, np.unique(files)
        if added := sorted(present - {name.decode() for name in indexed}):
            parts = {name: part["keys"] for name in added if (part := self._opened(name))}
            keys = np.concatenate([keys, *parts.values()])
            files = np.concatenate([files, *(np.full(len(k), n, "S32") for n, k in parts.items())])
            with contextlib.suppress(OSError):
                write_whole(path, _as_npz(keys=keys, files=files))
        return keys, files

    def _opened(self, name: str) -> dict[str, np.ndarray] | None:
        """Returns a file's arrays, or None if it is lost or damaged. It is then computed again."""
        with contextlib.suppress(OSError):
            content = (path := self.folder / f"{name}.npz").read_bytes()
            if _digest(content) == name:
                with np.load(io.BytesIO(content)) as arrays:
                    return dict(arrays)
            path.unlink()
        return None


def _as_npz(**arrays: Any) -> bytes:
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
