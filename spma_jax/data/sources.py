"""Resolves `data.source` to labelled images."""

import math
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from spma_jax.config.settings import DataSettings
from spma_jax.data.arrays import Domain, Split
from spma_jax.data.digits import read_digits
from spma_jax.data.numpy_files import read_npy_folder, read_npz
from spma_jax.data.store import StoredImages
from spma_jax.data.tfds import read_tfds
from spma_jax.errors import UsageError


def read_images(settings: DataSettings) -> Domain:
    """Reads the source, checks it against the settings, and caps each class."""
    source, path = settings.source, Path(os.path.expanduser(settings.source))
    if source.startswith("tfds:"):
        domain = read_tfds(source.removeprefix("tfds:"))
    elif source == "digits":
        domain = read_digits()
    elif source.lower().endswith(".npz"):
        domain = read_npz(path)
    elif source and path.is_dir():
        domain = read_npy_folder(path)
    else:
        raise UsageError(
            "data.source must be tfds:NAME, an .npz file, a folder of .npy files, digits or "
            f"(in the shift protocol) ribbon, got {source!r}"
        )
    if len(domain.class_names) < 2:
        raise UsageError(f"{source} has only one class")
    channels = domain.train.inputs.shape[-1]
    for name, values in (("mean", settings.mean), ("std", settings.std)):
        if len(values) not in (1, channels):
            raise UsageError(
                f"data.{name} has {len(values)} values, but the images have {channels} channels"
            )
    domain = domain.capped(settings.train_per_class, settings.test_per_class)
    size = sum(math.prod(split.inputs.shape) for split in (domain.train, domain.test))
    hold = _streamed if size > settings.stream_above_gb * 1e9 else _in_memory
    return replace(domain, train=hold(domain.train), test=hold(domain.test))


def _in_memory(split: Split) -> Split:
    return replace(split, inputs=np.asarray(split.inputs))


def _streamed(split: Split) -> Split:
    if isinstance(images := split.inputs, StoredImages):
        return split
    return replace(split, inputs=StoredImages.of(lambda: images))
