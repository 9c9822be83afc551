"""Reads images through TensorFlow Datasets, which is imported only here and only when used."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from spma_jax.config.settings import DataSettings
from spma_jax.data.arrays import Domain, Split
from spma_jax.data.image_cache import cached
from spma_jax.data.photos import LARGEST_KEPT_SIDE, ChooseShape, Shape, resized
from spma_jax.data.selection import labelled_domain
from spma_jax.errors import UsageError, unknown

_TEST_SPLITS = ("test", "validation", "val")
_LOCAL_DATA_ADVICE = (
    "To use local data, set TFDS_DATA_DIR to a folder where TFDS has prepared it, or pass "
    "--config.data.source=FILE.npz with the arrays x_train, y_train, x_test and y_test."
)


def read_tfds(name: str, settings: DataSettings, choose_shape: ChooseShape) -> Domain:
    """Downloads and prepares the data set if need be, then reads its training and test images."""
    tfds = _import_tfds()
    family = name.split(":")[0].split("/")[0]
    if family not in (known := tfds.list_builders(with_community_datasets=False)):
        raise unknown("TFDS data set", family, known)
    try:
        builder = tfds.builder(name)
        reader = _Reader(tfds, builder, choose_shape, settings.interpolation)
        download = tfds.download.DownloadConfig(try_download_gcs=False)
        builder.download_and_prepare(download_config=download)
        train, test = reader.splits(reads_test=not settings.validation)
    except (UsageError, MemoryError):
        raise
    except Exception as error:  # TFDS passes on whatever its downloader or TensorFlow raised.
        raise UsageError(
            f"cannot download or read tfds:{name} ({type(error).__name__}: {error}). "
            + _LOCAL_DATA_ADVICE
        ) from error
    domain = labelled_domain(train, test, settings, f"tfds:{name}")
    names = builder.info.features[reader.label_key].names
    return replace(domain, class_names=tuple(names[int(value)] for value in domain.class_names))


class _Reader:
    def __init__(
        self, tfds: Any, builder: Any, choose_shape: ChooseShape, interpolation: str
    ) -> None:
        self._interpolation = interpolation
        self._tfds, self._builder, self._choose_shape = tfds, builder, choose_shape
        features, supervised = builder.info.features, builder.info.supervised_keys or (None, None)

        def key(kind: type, *candidates: Any) -> str:
            for name in candidates:
                if isinstance(name, str) and name in features and isinstance(features[name], kind):
                    return name
            raise UsageError(f"tfds:{builder.name} does not hold images with one class each")

        self._image_key = key(tfds.features.Image, supervised[0], "image")
        self._undecoded = {self._image_key: tfds.decode.SkipDecoding()}
        self.label_key = key(tfds.features.ClassLabel, supervised[1], "label")

    def splits(self, *, reads_test: bool) -> tuple[Split, Split | None]:
        """Returns (train, test). `test` is None if there is none, and empty if it is not read."""
        present = self._builder.info.splits
        if "train" not in present:
            raise UsageError(f"tfds:{self._builder.name} has no train split")
        tests = (name for name in _TEST_SPLITS if name in present)
        test = next((name for name in tests if self._is_labelled(name)), None)
        names = ["train", test] if test and reads_test else ["train"]
        shape = self._builder.info.features[self._image_key].shape
        if None in shape or shape[-1] not in (1, 3) or max(shape) > LARGEST_KEPT_SIDE:
            records = (r for name in names for r in self._records(name))
            shape = self._choose_shape((*r[self._image_key].shape[:2], 3) for r in records)
        train, *others = (self._split(name, shape) for name in names)
        return train, next(iter(others), train.take(np.arange(0))) if test else None

    def _is_labelled(self, split: str) -> bool:
        """Whether a split has real labels. In a competition's test split they are all -1."""
        return next(self._records(split, self._undecoded))[self.label_key] >= 0

    def _split(self, name: str, shape: Shape) -> Split:
        keys = [(r[self.label_key], r.get("id", 0)) for r in self._records(name, self._undecoded)]
        labels, ids = map(np.array, zip(*keys, strict=True))
        own = (_eight_bit(record[self._image_key]) for record in self._records(name))
        images = (resized(image, shape, self._interpolation) for image in own)
        folder = Path(self._builder.data_dir)
        state = (folder / "dataset_info.json").stat().st_mtime_ns
        what = folder, name, self._interpolation
        split = Split(cached(what, state, (len(labels), *shape), images), labels)
        # TFDS shuffles as it prepares; the ids give the original order back.
        order = np.argsort(ids, kind="stable")
        return split.take(order[labels[order] >= 0])

    def _records(self, split: str, decoders: Any = None) -> Iterator[dict[str, Any]]:
        yield from self._builder.as_dataset(split=split, decoders=decoders).as_numpy_iterator()


def _eight_bit(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels
    return np.round(pixels / 257 if pixels.dtype == np.uint16 else pixels * 255).astype(np.uint8)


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
