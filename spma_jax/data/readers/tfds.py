"""Reads images through TensorFlow Datasets, which is imported only here and only when used."""

import contextlib
import hashlib
import sys
from collections.abc import Iterator
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from spma_jax.data.arrays import Domain, Split, StoredImages
from spma_jax.data.caches.images import cached
from spma_jax.data.readers.listing import composed
from spma_jax.data.readers.photos import LARGEST_KEPT_SIDE, ChooseShape, Framing
from spma_jax.data.selection import labelled_domain, sampled, separated
from spma_jax.settings.run import DataSettings
from spma_jax.system import files, locks
from spma_jax.system.errors import UsageError, unknown

if TYPE_CHECKING:
    import tensorflow as tf
    from tensorflow_datasets.core import DatasetBuilder

_TEST_SPLITS = ("test", "validation", "val")
_ROWS_OF_A_SPLIT = 2**40  # more than any has
_LOCAL_DATA_ADVICE = (
    "To use local data, set TFDS_DATA_DIR to a folder where TFDS has prepared it, or pass "
    "--config.data.source=FILE.npz with the arrays x_train, y_train, x_test and y_test."
)


def read_tfds(name: str, settings: DataSettings, choose_shape: ChooseShape) -> Domain:
    """Downloads and prepares the data set if need be, then decodes the images that are kept."""
    with _tfds(name) as tfds:
        family = name.split(":")[0].split("/")[0]
        known = tfds.list_builders(with_community_datasets=False)
        if family not in known:
            raise unknown("TFDS data set", family, known)
        try:
            return _Reader(tfds, _prepared(tfds, name), choose_shape).domain(settings)
        except (UsageError, MemoryError):
            raise
        except Exception as error:  # TFDS passes on whatever its downloader or TensorFlow raised.
            if isinstance(error, ImportError) and "cv2" in str(error):
                raise _not_installed(name, "opencv") from error
            raise UsageError(
                f"cannot download or read tfds:{name} ({type(error).__name__}: {error}). "
                + _LOCAL_DATA_ADVICE
            ) from error


def _prepared(tfds: ModuleType, name: str) -> "DatasetBuilder":
    if (builder := tfds.builder(name)).is_prepared():
        return builder
    lock = files.location(builder.data_dir_root) / f".{builder.name}.lock"
    with locks.in_turn(lock, f"prepare tfds:{name}"):
        builder = tfds.builder(name)  # A new one sees what another process has prepared.
        download = tfds.download.DownloadConfig(try_download_gcs=False)
        builder.download_and_prepare(download_config=download)
    return builder


class _Reader:
    def __init__(
        self, tfds: ModuleType, builder: "DatasetBuilder", choose_shape: ChooseShape
    ) -> None:
        self._builder, self._choose_shape = builder, choose_shape
        features, supervised = builder.info.features, builder.info.supervised_keys or (None, None)

        def key(kind: type, *candidates: object) -> str:
            for name in candidates:
                if isinstance(name, str) and name in features and isinstance(features[name], kind):
                    return name
            raise UsageError(f"tfds:{builder.name} does not hold images with one class each")

        self._image_key = key(tfds.features.Image, supervised[0], "image")
        # Other images, such as CUB's masks, are not needed at all.
        images = (name for name in features if isinstance(features[name], tfds.features.Image))
        self._undecoded = {name: tfds.decode.SkipDecoding() for name in images}
        self._label_key = key(tfds.features.ClassLabel, supervised[1], "label")

    def domain(self, settings: DataSettings) -> Domain:
        present, source = self._builder.info.splits, f"tfds:{self._builder.name}"
        if "train" not in present:
            raise UsageError(f"{source} has no train split")
        tests = (name for name in _TEST_SPLITS if name in present)
        test = next((name for name in tests if self._is_labelled(name)), None)
        names = ["train", test] if test and not settings.validation else ["train"]
        # Rows are chosen by their numbers, so that only the chosen ones are decoded.
        splits = [self._numbered(name, number) for number, name in enumerate(names)]
        whole = labelled_domain(splits[0], splits[-1] if test else None, settings, source)
        classes = self._builder.info.features[self._label_key].names
        class_names = tuple(composed(classes[int(value)]) for value in whole.class_names)
        kept = sampled(replace(whole, class_names=class_names), settings)
        rows = np.unique(np.concatenate([kept.train.inputs, kept.test.inputs]))
        images, margin = self._images(names, rows, Framing.of(settings))
        train, held = (
            Split(images[np.searchsorted(rows, split.inputs)], split.labels)
            for split in (kept.train, kept.test)
        )
        return separated(replace(kept, train=train, test=held, margin=margin), settings)

    def _is_labelled(self, split: str) -> bool:
        """Returns True if a split has real labels. In a competition's test split all are -1."""
        return next(self._records(split).as_numpy_iterator())[self._label_key] >= 0

    def _numbered(self, name: str, number: int) -> Split:
        """Returns the split with each record's number instead of its image."""
        records = self._records(name).as_numpy_iterator()
        keys = [(record[self._label_key], record.get("id", 0)) for record in records]
        labels, ids = map(np.array, zip(*keys, strict=True))
        # TFDS shuffles as it prepares; the ids give the original order back.
        order = np.argsort(ids, kind="stable")
        order = order[labels[order] >= 0]
        return Split(order + number * _ROWS_OF_A_SPLIT, labels[order])

    def _images(
        self, names: list[str], rows: np.ndarray, framing: Framing
    ) -> tuple[StoredImages, int]:
        """Returns the decoded rows and their margin. Small images of one size stay as they are."""
        shape = self._builder.info.features[self._image_key].shape
        if None in shape or shape[-1] not in (1, 3) or max(shape) > LARGEST_KEPT_SIDE:
            # Of all records, so that the selection does not decide the size.
            every = (self._builder.as_dataset(split=name).as_numpy_iterator() for name in names)
            shapes = ((*r[self._image_key].shape[:2], 3) for records in every for r in records)
            shape = self._choose_shape(shapes)
        else:
            framing = Framing()
        folder = files.location(self._builder.data_dir)
        what = str(folder), names, framing, hashlib.sha256(rows.data).hexdigest()
        info = folder / "dataset_info.json"
        state = info.read_bytes(), getattr(info.stat(), "st_mtime_ns", 0)
        decoded = map(_eight_bit, self._decoded(names, rows))
        images = (framing.resized(image, shape) for image in decoded)
        return cached(what, state, (len(rows), *shape), images), framing.margin

    def _decoded(self, names: list[str], rows: np.ndarray) -> Iterator[np.ndarray]:
        import tensorflow as tf

        decode = self._builder.info.features[self._image_key].decode_example
        for number, name in enumerate(names):
            own = rows[rows // _ROWS_OF_A_SPLIT == number] % _ROWS_OF_A_SPLIT
            if not len(own):
                continue
            is_kept = tf.data.Dataset.from_tensor_slices(np.bincount(own) > 0)
            pairs = tf.data.Dataset.zip((self._records(name), is_kept)).filter(lambda _, on: on)
            yield from pairs.map(lambda r, _: decode(r[self._image_key])).as_numpy_iterator()

    def _records(self, split: str) -> "tf.data.Dataset":
        return self._builder.as_dataset(split=split, decoders=self._undecoded)


def _eight_bit(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels
    return np.round(pixels / 257 if pixels.dtype == np.uint16 else pixels * 255).astype(np.uint8)


def _not_installed(name: str, extras: str) -> UsageError:
    return UsageError(
        f'tfds:{name} needs more packages. In the clone, run: pip install ".[{extras}]"'
    )


@contextlib.contextmanager
def _tfds(name: str) -> Iterator[ModuleType]:
    is_ours = "tensorflow" not in sys.modules
    try:
        import tensorflow as tf
        import tensorflow_datasets as tfds
    except ImportError as error:
        if error.name == "tensorflow":
            raise _not_installed(name, "tfds,tensorflow") from error
        if error.name == "tensorflow_datasets":  # The user's own TensorFlow stays.
            raise _not_installed(name, "tfds") from error
        raise UsageError(f"cannot import TFDS ({error}). {_LOCAL_DATA_ADVICE}") from error
    if is_ours:  # It would reserve the GPU's memory. A program that uses it decides that itself.
        tf.config.set_visible_devices([], "GPU")
    # Otherwise each builder first asks a cloud bucket for metadata, and stalls a host offline.
    bucket = tfds.core.utils.gcs_utils
    was_disabled, bucket._is_gcs_disabled = bucket._is_gcs_disabled, True
    try:
        yield tfds
    finally:
        bucket._is_gcs_disabled = was_disabled
