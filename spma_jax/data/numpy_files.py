"""Reads images from an .npz file, or maps them from a folder of .npy files."""

import functools
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from spma_jax.data.arrays import Domain, Split
from spma_jax.data.store import StoredImages
from spma_jax.errors import UsageError

_REQUIRED = ("x_train", "y_train", "x_test", "y_test")


def read_npz(path: Path) -> Domain:
    """Reads x_train, y_train, x_test, y_test and, if present, class_names."""
    if not path.is_file():
        raise UsageError(f"data.source {str(path)!r} does not exist")
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            arrays = {n: _array(archive, n) for n in archive if n in (*_REQUIRED, "class_names")}
        return _domain(arrays)
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(f"cannot use {path}: {error}") from error


def read_npy_folder(folder: Path) -> Domain:
    """Takes the same arrays from x_train.npy and so on. The images stay on disk."""
    paths = [folder / f"{name}.npy" for name in (*_REQUIRED, "class_names")]
    try:
        domain = _domain({path.stem: _mapped(path) for path in paths if path.exists()})
    except ValueError as error:
        raise UsageError(f"cannot use {folder}: {error}") from error

    def stored(split: Split, name: str) -> Split:
        reopen = functools.partial(_mapped_images, folder.absolute() / name)
        return replace(split, inputs=StoredImages.of(reopen))

    train, test = stored(domain.train, "x_train.npy"), stored(domain.test, "x_test.npy")
    return replace(domain, train=train, test=test)


def _mapped(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (OSError, EOFError, ValueError) as error:
        raise UsageError(f"{path.name} is not a whole array of numbers or text: {error}") from error


def _mapped_images(path: Path) -> np.ndarray:
    return _with_channels(_mapped(path))


def _with_channels(images: np.ndarray) -> np.ndarray:
    return images[..., None] if images.ndim == 3 else images


def _array(archive: np.lib.npyio.NpzFile, name: str) -> np.ndarray:
    try:
        return archive[name]
    except ValueError as error:
        raise ValueError(
            f"{name} must be saved as numbers or text, as by np.array(list(values)) ({error})"
        ) from error


def _domain(arrays: dict[str, np.ndarray]) -> Domain:
    if missing := [name for name in _REQUIRED if name not in arrays]:
        raise ValueError(f"it has no array {', '.join(missing)}")
    x_train, y_train = _images_and_labels(arrays, "train")
    x_test, y_test = _images_and_labels(arrays, "test")
    if x_train.shape[1:] != x_test.shape[1:]:
        raise ValueError(f"x_train holds {x_train.shape[1:]} images, x_test {x_test.shape[1:]}")
    classes = np.unique(y_train)
    if unmatched := set(classes.tolist()) ^ set(y_test.tolist()):
        raise ValueError(f"labels {sorted(unmatched)[:10]} are in only one of y_train and y_test")
    names = arrays.get("class_names", classes)
    if names.shape != classes.shape:
        raise ValueError(
            f"class_names has shape {names.shape}, but there are {len(classes)} classes"
        )
    return Domain(
        Split(x_train, np.searchsorted(classes, y_train).astype(np.int32)),
        Split(x_test, np.searchsorted(classes, y_test).astype(np.int32)),
        tuple(n.decode() if isinstance(n, bytes) else str(n) for n in names.tolist()),
    )


def _images_and_labels(arrays: dict[str, np.ndarray], split: str) -> tuple[np.ndarray, np.ndarray]:
    images, labels = arrays[f"x_{split}"], arrays[f"y_{split}"]
    if images.dtype != np.uint8:
        raise ValueError(f"x_{split} must hold uint8 pixels, not {images.dtype}")
    images = _with_channels(images)
    if images.ndim != 4 or images.shape[-1] not in (1, 3) or not images.size:
        raise ValueError(f"x_{split} must be (images, height, width, 1 or 3), not {images.shape}")
    if labels.shape not in ((len(images),), (len(images), 1)):
        raise ValueError(f"y_{split} must be ({len(images)},) like x_{split}, not {labels.shape}")
    if not np.issubdtype(labels.dtype, np.integer):
        raise ValueError(f"y_{split} must hold integers, not {labels.dtype}")
    return images, labels.ravel()
