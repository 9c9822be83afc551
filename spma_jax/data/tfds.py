"""Reads images through TensorFlow Datasets, which is imported only here and only when used."""

import contextlib
import os
from typing import Any

import numpy as np

from spma_jax.data.arrays import Domain, Split
from spma_jax.errors import UsageError, unknown

_LOCAL_DATA_ADVICE = (
    "To use local data, set TFDS_DATA_DIR to a folder where TFDS has prepared it, or pass "
    "--config.data.source=FILE.npz with the arrays x_train, y_train, x_test and y_test."
)


def read_tfds(name: str) -> Domain:
    """Downloads and prepares the data set if need be, then reads its train and test splits."""
    tfds = _import_tfds()
    family = name.split(":")[0].split("/")[0]
    if family not in (known := tfds.list_builders(with_community_datasets=False)):
        raise unknown("TFDS data set", family, known)
    try:
        builder = tfds.builder(name)
        _require_labelled_images(builder.info)
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )
        train, test = (
            _split(tfds.as_numpy(builder.as_dataset(split=split, batch_size=-1)))
            for split in ("train", "test")
        )
    except (UsageError, MemoryError):
        raise
    except Exception as error:  # TFDS passes on whatever its downloader or TensorFlow raised.
        raise UsageError(
            f"cannot download or read tfds:{name} ({type(error).__name__}: {error}). "
            + _LOCAL_DATA_ADVICE
        ) from error
    return Domain(train, test, tuple(builder.info.features["label"].names))


def _import_tfds() -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        import tensorflow as tf
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise UsageError(
            f"TFDS sources need the tfds extra ({error}). In a clone, run: "
            f'pip install ".[tfds]". {_LOCAL_DATA_ADVICE}'
        ) from error
    # TensorFlow would otherwise reserve the GPU's memory. It refuses only if the caller's own
    # program has already started it.
    with contextlib.suppress(RuntimeError):
        tf.config.set_visible_devices([], "GPU")
    # Otherwise each builder first asks a cloud bucket for metadata, and stalls a host offline.
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    return tfds


def _require_labelled_images(info: Any) -> None:
    features = info.features
    if "image" not in features or "label" not in features or None in features["image"].shape:
        raise UsageError(f"tfds:{info.name} does not hold labelled images of one fixed size")


def _split(records: dict[str, np.ndarray]) -> Split:
    split = Split(records["image"], records["label"].astype(np.int32))
    # TFDS shuffles as it prepares; the ids give the original order back.
    return split.take(np.argsort(records["id"])) if "id" in records else split
