"""Resolves `data.source` to labelled images."""

import os
from pathlib import Path

from spma_jax.config.settings import DataSettings
from spma_jax.data.arrays import Domain
from spma_jax.data.digits import read_digits
from spma_jax.data.npz import read_npz
from spma_jax.data.tfds import read_tfds
from spma_jax.errors import UsageError


def read_images(settings: DataSettings) -> Domain:
    """Reads the source, checks it against the settings, and caps each class."""
    source = settings.source
    if source.startswith("tfds:"):
        domain = read_tfds(source.removeprefix("tfds:"))
    elif source == "digits":
        domain = read_digits()
    elif source.lower().endswith(".npz"):
        domain = read_npz(Path(os.path.expanduser(source)))
    else:
        raise UsageError(
            "data.source must be tfds:NAME, an .npz file, digits or (in the shift protocol) "
            f"ribbon, got {source!r}"
        )
    if len(domain.class_names) < 2:
        raise UsageError(f"{source} has only one class")
    channels = domain.train.inputs.shape[-1]
    for name, values in (("mean", settings.mean), ("std", settings.std)):
        if len(values) not in (1, channels):
            raise UsageError(
                f"data.{name} has {len(values)} values, but the images have {channels} channels"
            )
    return domain.capped(settings.train_per_class, settings.test_per_class)
