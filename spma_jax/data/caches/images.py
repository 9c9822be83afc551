"""Keeps decoded images on disk, so that a source is decoded once and need not fit in memory."""

import contextlib
import hashlib
import logging
import math
import weakref
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from spma_jax.data.arrays import StoredImages
from spma_jax.data.readers.photos import Shape
from spma_jax.system import caches, files, locks
from spma_jax.system.messages import progress_bar

logger = logging.getLogger(__name__)

# Raise it when decoding changes. A file holds the raw pixels, row after row, and their CRC-32.
_FORMAT_VERSION = 2
_CRC_BYTES, _BYTES_AT_ONCE = 4, 2**24
_ADVICE = ". XDG_CACHE_HOME moves that cache."


def cached(what: object, state: object, shape: Shape, images: Iterable[np.ndarray]) -> StoredImages:
    """Returns the images from the disk cache, and consumes `images` only if it must fill it.

    Args:
      what: names the source, by its `repr`.
      state: changes whenever the source does, and the older copy is then deleted.
      shape: of all the images together.
      images: yields each row.
    """
    folder = caches.entry_folder("images", _digest((what, shape[1:])))
    path, size = folder / f"{_digest((_FORMAT_VERSION, state))}.rgb", math.prod(shape)
    # Held open, since another run may delete it as out of date.
    if (file := _intact(path, size)) is None:
        with files.writing(path, _ADVICE), locks.in_turn(folder / ".lock", "decode the images"):
            if (file := _intact(path, size)) is None:
                if path.exists():
                    logger.warning(f"{path} is damaged, so the images are decoded again")
                _write(path, progress_bar(images, "decoding", shape[0], unit="image"))
                file = path.open("rb")
        caches.trim()

    def reopen() -> np.ndarray:
        return np.memmap(file, np.uint8, "r", shape=shape)

    weakref.finalize(reopen, file.close)
    return StoredImages.of(reopen)


def _intact(path: Path, size: int) -> BinaryIO | None:
    with contextlib.ExitStack() as stack, contextlib.suppress(FileNotFoundError):
        file, crc = stack.enter_context(path.open("rb")), 0
        for start in range(0, size, _BYTES_AT_ONCE):
            crc = zlib.crc32(file.read(min(_BYTES_AT_ONCE, size - start)), crc)
        if file.read() == crc.to_bytes(_CRC_BYTES):
            stack.pop_all()
            return file
    return None


def _write(path: Path, images: Iterable[np.ndarray]) -> None:
    draft, crc = path.with_name("draft"), 0
    try:
        with draft.open("wb") as file:
            for image in images:
                pixels = image.tobytes()
                file.write(pixels)
                crc = zlib.crc32(pixels, crc)
            file.write(crc.to_bytes(_CRC_BYTES))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    for stale in set(path.parent.glob("*.rgb")) - {path}:
        stale.unlink(missing_ok=True)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]
