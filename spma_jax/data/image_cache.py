"""Keeps decoded images on disk, so that a source is decoded once and need not fit in memory."""

import hashlib
import math
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from spma_jax.config.caches import cache_folder
from spma_jax.data.arrays import StoredImages
from spma_jax.data.photos import Shape
from spma_jax.messages import progress_bar

# Raise it when decoding changes. A file holds the raw pixels, row after row.
_FORMAT_VERSION = 1


def cached(what: Any, state: Any, shape: Shape, images: Iterable[np.ndarray]) -> StoredImages:
    """Returns the images from the disk cache, and consumes `images` only if it must fill it.

    Args:
      what: names the source, by its `repr`.
      state: changes whenever the source does, and the older copy is then deleted.
      shape: of all the images together.
      images: yields each row.
    """
    folder = cache_folder("images") / _digest((_FORMAT_VERSION, what, shape[1:]))
    path = folder / f"{_digest(state)}.rgb"
    if not path.is_file() or path.stat().st_size != math.prod(shape):
        _write(path, progress_bar(images, "decoding", shape[0], unit="image"))
    # Held open, since another run may delete it as out of date.
    file = path.open("rb")

    def reopen() -> np.ndarray:
        return np.memmap(file, np.uint8, "r", shape=shape)

    weakref.finalize(reopen, file.close)
    return StoredImages.of(reopen)


def _write(path: Path, images: Iterable[np.ndarray]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
        draft = Path(drafts, path.name)
        with draft.open("wb") as file:
            file.writelines(image.tobytes() for image in images)
        draft.replace(path)
    for stale in set(path.parent.glob("*.rgb")) - {path}:
        stale.unlink(missing_ok=True)


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]
