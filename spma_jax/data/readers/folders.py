"""Reads the photos of a folder or a table."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from spma_jax.data.arrays import Domain, Split
from spma_jax.data.caches.images import cached
from spma_jax.data.readers import photos
from spma_jax.data.readers.layouts import ByClass, Layout, find_layout
from spma_jax.data.readers.listing import composed
from spma_jax.data.readers.photos import ChooseShape, Framing, Shape
from spma_jax.data.readers.pixel_scale import Peaks, float_range
from spma_jax.data.readers.tables import read_metadata, read_table
from spma_jax.data.selection import labelled_domain, sampled, separated
from spma_jax.settings.run import DataSettings
from spma_jax.system import caches
from spma_jax.system.threads import in_parallel

logger = logging.getLogger(__name__)


def read_folder(root: Path, settings: DataSettings, choose_shape: ChooseShape) -> Domain:
    """Decodes the photos that the settings keep, to the shape that `choose_shape` picks."""
    train, test = _layout(root, settings)
    if settings.pixels == "verbatim" and root.is_dir():
        train, test = _without_hif(train), None if test is None else _without_hif(test)
    ids = [composed(f"{name}/{path.stem}") for name, paths in train.items() for path in paths]
    splits = _named(train), None if test is None else _named(test)
    files = sampled(labelled_domain(*splits, settings, root, ids), settings)
    paths = np.concatenate([files.train.inputs, files.test.inputs]).tolist()
    shape = choose_shape(map(photos.upright_shape, paths))
    # The inode tells apart the local disks of hosts that share a home. An archive's folder gets a
    # new one with each version, whose images must replace the last one's.
    inode = 0 if root.is_relative_to(caches.root()) else root.stat().st_ino
    caps = settings.train_per_class, settings.test_per_class, settings.test_share == 0
    what = root.resolve(), inode, settings.paper_classes, *caps, settings.validation
    state, decoded = [_state(path, root) for path in paths], _decoded(paths, shape, settings)
    images = cached((*what, Framing.of(settings)), state, (len(paths), *shape), decoded)
    count = len(files.train.labels)
    names = np.array(list(map(str, paths)))
    whole = Split(images, np.concatenate([files.train.labels, files.test.labels]), names)
    learned, scored = whole.take(np.arange(count)), whole.take(np.arange(count, len(paths)))
    found = replace(files, train=learned, test=scored, margin=settings.margin)
    return separated(replace(found, float_range=float_range(paths)), settings)


def _layout(root: Path, settings: DataSettings) -> Layout:
    if root.is_file():
        return read_table(root)
    described = None if settings.labels == "verbatim" else read_metadata(root)
    return described or find_layout(root)


def _without_hif(classes: ByClass) -> ByClass:
    """Leaves out .hif files, which format 1 skipped, so that its runs keep their examples."""
    kept = {
        name: [path for path in paths if path.suffix.lower() != ".hif"]
        for name, paths in classes.items()
    }
    if kept != classes:
        logger.warning("skipped the .hif files, as data.pixels=verbatim asks")
    return {name: paths for name, paths in kept.items() if paths}


def _named(classes: ByClass) -> Split:
    paths = [path for members in classes.values() for path in members]
    names = [name for name, members in classes.items() for _ in members]
    return Split(np.array(paths, object), np.array(names))


def _state(path: Path, root: Path) -> tuple[str, int, int, int]:
    # A copy can preserve a file's size and mtime, but not its ctime.
    stat = path.stat()
    return os.path.relpath(path, root), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _decoded(paths: Sequence[Path], shape: Shape, settings: DataSettings) -> Iterator[np.ndarray]:
    peaks, framing = Peaks(), Framing.of(settings)

    def read(path: Path) -> np.ndarray:
        with photos.opened(path) as image:
            if not settings.pixel_range:
                peaks.add(image, path)
            return framing.decoded(image, shape)

    yield from in_parallel(read, paths)  # Pillow decodes outside the GIL.
    peaks.require_usual_scale(of_most=settings.pixels == "checked")
