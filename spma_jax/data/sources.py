"""Resolves a source, such as `data.source`, to labelled inputs of one shape."""

import functools
import logging
import math
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from spma_jax.data.arrays import Domain, Split, StoredImages, fingerprint
from spma_jax.data.caches.images import cached
from spma_jax.data.readers import archives, cells
from spma_jax.data.readers.embedded import read_digits
from spma_jax.data.readers.folders import read_folder
from spma_jax.data.readers.listing import composed
from spma_jax.data.readers.numpy_files import is_npy_folder, read_npy_folder, read_npz
from spma_jax.data.readers.photos import LARGEST_KEPT_SIDE, ChooseShape, Framing, Shape
from spma_jax.data.readers.text_tables import read_texts
from spma_jax.data.readers.tfds import read_tfds
from spma_jax.data.selection import selected
from spma_jax.data.texts import Tokenize
from spma_jax.settings.run import DataSettings
from spma_jax.system import limits
from spma_jax.system.errors import UsageError

logger = logging.getLogger(__name__)

_USUAL_SIDE = {"cifar": 32, "imagenet": 224}


def read_images(
    settings: DataSettings, stem: str = "cifar", tokenize: Tokenize | None = None
) -> Domain:
    """Reads `data.source`, which decides the shape of a model's inputs. Texts need `tokenize`."""
    domain = _read(settings, functools.partial(choose_shape, settings, stem), tokenize)
    if len(domain.class_names) < 2:
        raise UsageError(f"{settings.source} has only one class. Give examples of at least two.")
    return held(domain, stored_shape(domain.input_shape, settings), settings).scorable()


def stored_shape(shape: Shape, settings: DataSettings) -> Shape:
    """Returns the shape in which a new model stores inputs that come in `shape`."""
    if len(shape) == 3:
        _check_normalisation(settings)
        if side := settings.stored_side:
            shape = (side, side, shape[-1])
        too_large = "without a data.image_size, the images have a side of {} pixels"
        limits.require_within(max(shape[:2]), limits.ARRAY_SIDE, too_large, "Set data.image_size.")
    return shape


def read_more(
    source: str, settings: DataSettings, shape: Shape, tokenize: Tokenize | None = None
) -> Domain:
    """Reads another source, and resizes its images to an existing model's input `shape`."""

    def models_shape(_: Iterator[Shape]) -> Shape:
        if len(shape) != 3:
            raise UsageError(
                f"{source} holds images, but the model takes feature rows. Give an .npz file of "
                "rows like those it learned."
            )
        return shape

    domain = _read(replace(settings, source=source, paper_classes=()), models_shape, tokenize)
    if domain.input_shape != shape and {len(domain.input_shape), len(shape)} != {3}:
        raise UsageError(
            f"{source} holds inputs of {domain.input_shape}, the model's are {shape}. Prepare "
            "them as the model's training data was."
        )
    return held(domain, shape, settings)


def _read(settings: DataSettings, choose_shape: ChooseShape, tokenize: Tokenize | None) -> Domain:
    source, path = settings.source, Path(os.path.expanduser(settings.source))
    is_archive = source.lower().endswith(archives.SUFFIXES) and path.is_file()
    if source.startswith("tfds:") and not tokenize:
        return read_tfds(source.removeprefix("tfds:"), settings, choose_shape)
    if tokenize and not is_archive:
        domain = read_texts(path, settings, tokenize)
    elif source == "digits":
        domain = read_digits()
    elif source and path.is_dir():
        if not is_npy_folder(path):
            return read_folder(path, settings, choose_shape)
        domain = read_npy_folder(path, settings)
    elif is_archive:
        folder = archives.unpacked(path, any_names=settings.labels != "checked")
        return _read(replace(settings, source=str(folder)), choose_shape, tokenize)
    elif source.lower().endswith(cells.SUFFIXES) and path.is_file():
        return read_folder(path, settings, choose_shape)
    elif source.lower().endswith(".npz") and path.is_file():
        domain = read_npz(path, settings)
    else:
        problem = "is another kind of file" if source and path.exists() else "does not exist"
        raise UsageError(
            f"{source!r} {problem}. A source must be tfds:NAME, a folder, an .npz file, "
            "a .csv, a .zip or .tar, or digits."
        )
    return selected(replace(domain, class_names=tuple(map(composed, domain.class_names))), settings)


def choose_shape(settings: DataSettings, stem: str, own_shapes: Iterator[Shape]) -> Shape:
    """Returns the shape in which to store photos that have those shapes."""
    if side := settings.stored_side:
        return side, side, 3
    first = next(own_shapes)
    if max(first) <= LARGEST_KEPT_SIDE and all(shape == first for shape in own_shapes):
        return first
    side = _USUAL_SIDE[stem]
    logger.info(f"{settings.source}: scaled to {side} px. data.image_size changes that.")
    return side, side, 3


def _check_normalisation(settings: DataSettings) -> None:
    # Three values make a grey image a colour one, as a pretrained network needs.
    for name, values in (("mean", settings.mean), ("std", settings.std)):
        if len(values) not in (1, 3):
            raise UsageError(f"data.{name} has {len(values)} values, but must have 1 or 3")
    is_std_of_bytes = min(settings.std) > 10 and settings.pixels == "checked"
    if max(settings.mean) > 1 or is_std_of_bytes:
        raise UsageError("data.mean and data.std apply to pixels in 0..1, so divide them by 255")


def held(domain: Domain, shape: Shape, settings: DataSettings) -> Domain:
    """Resizes the inputs to `shape`, and loads them into memory unless they are to be streamed."""
    count = len(domain.train.labels) + len(domain.test.labels)
    dtype = np.dtype(np.uint8) if len(shape) > 1 else np.asarray(domain.train.inputs[:1]).dtype
    is_streamed = count * math.prod(shape) * dtype.itemsize > settings.stream_above_gb * 1e9

    def hold(split: Split) -> Split:
        images = split.inputs
        if not len(images):
            return replace(split, inputs=np.zeros((0, *shape), dtype))
        if images.shape[1:] != shape or (len(shape) == 3 and domain.margin != settings.margin):
            images = _resized(split, shape, Framing.of(settings))
        if not is_streamed:
            return replace(split, inputs=np.asarray(images))
        stored = images if isinstance(images, StoredImages) else StoredImages.of(lambda: images)
        return replace(split, inputs=stored)

    if not domain.is_reserve:
        return replace(domain, train=hold(domain.train), test=hold(domain.test))
    # In one piece, so that `Domain.rejoined` copies nothing.
    whole, first = hold(domain.train.joined(domain.test)), len(domain.train.labels)
    return replace(domain, train=whole.take(slice(first)), test=whole.take(slice(first, None)))


def _resized(split: Split, shape: Shape, framing: Framing) -> StoredImages:
    """Resizes a split's images into the disk cache, since the result may not fit in memory."""
    images = split.inputs
    own = (np.asarray(images[row : row + 1])[0] for row in range(len(images)))
    rows = (framing.resized(image, shape) for image in own)
    content = fingerprint(Domain(split, split.take(np.arange(0)), ()))
    return cached((content, framing), None, (len(images), *shape), rows)
