"""Reads a data set from an .npz file, or maps it from a folder of .npy files."""

import functools
import logging
import math
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from spma_jax.data.arrays import Domain, Split, StoredImages
from spma_jax.data.conventions import as_text, clean_inputs, clean_labels
from spma_jax.data.labels import cleaned
from spma_jax.data.selection import labelled_domain
from spma_jax.settings.run import DataSettings
from spma_jax.system.errors import UsageError

logger = logging.getLogger(__name__)

MAX_ARRAY_BYTES = 64 * 10**9

_TRAIN, _TEST = ("x_train", "y_train"), ("x_test", "y_test")
_MEDMNIST = {"x_train": "train_images", "y_train": "train_labels"}
_MEDMNIST |= {"x_test": "test_images", "y_test": "test_labels"}


def read_npz(path: Path, settings: DataSettings) -> Domain:
    """Reads x_train and y_train and, if present, x_test, y_test and class_names."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = set(archive.namelist())
            names = {n: n if f"{n}.npy" in members else _MEDMNIST.get(n) for n in _wanted(settings)}
            arrays = {
                n: _member(archive, s) for n, s in names.items() if s and f"{s}.npy" in members
            }
        unread = sorted(member[:-4] for member in members - {f"{s}.npy" for s in names.values()})
        if unread and not settings.validation:
            logger.warning(f"{path}: skipped the arrays {unread}")
        return _domain(arrays, settings)
    except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(f"cannot use {path}: {error}") from error


def is_npy_folder(folder: Path) -> bool:
    return any((folder / f"{name}.npy").exists() for name in (*_TRAIN, *_TEST))


def read_npy_folder(folder: Path, settings: DataSettings) -> Domain:
    """Reads the arrays of `read_npz` from x_train.npy and so on. uint8 images stay on disk."""
    paths = [folder / f"{name}.npy" for name in _wanted(settings)]
    try:
        domain = _domain({path.stem: mapped(path) for path in paths if path.exists()}, settings)
    except ValueError as error:
        raise UsageError(f"cannot use {folder}: {error}") from error

    def stored(split: Split, name: str) -> Split:
        inputs = split.inputs
        if not (isinstance(inputs, np.memmap) and inputs.dtype == np.uint8 and len(inputs)):
            return split
        reopen = functools.partial(_mapped_images, folder.absolute() / name)
        return replace(split, inputs=StoredImages.of(reopen))

    train, test = stored(domain.train, "x_train.npy"), stored(domain.test, "x_test.npy")
    return replace(domain, train=train, test=test)


def mapped(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (OSError, EOFError, ValueError) as error:
        raise UsageError(f"{path.name} is not a whole array of numbers or text: {error}") from error


def _wanted(settings: DataSettings) -> tuple[str, ...]:
    return *_TRAIN, *(() if settings.validation else _TEST), "class_names"


def _mapped_images(path: Path) -> np.ndarray:
    return clean_inputs({path.name: mapped(path)})[0]


def _member(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(f"{name}.npy") as file:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(file)
        if dtype.hasobject:
            raise ValueError(
                f"{name} must be saved as numbers or text, as by np.array(list(values))"
            )
        if (size := math.prod(shape) * dtype.itemsize) > MAX_ARRAY_BYTES:
            raise ValueError(
                f"{name} takes {size / 1e9:.0f} GB, and the limit is {MAX_ARRAY_BYTES / 1e9:.0f}. "
                "A folder of .npy files has none."
            )
        if size > archive.getinfo(f"{name}.npy").file_size:
            raise ValueError(f"{name} is cut off")
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)


def _domain(arrays: dict[str, np.ndarray], settings: DataSettings) -> Domain:
    has_test = bool(arrays.keys() & {*_TEST})
    required = (*_TRAIN, *_TEST) if has_test else _TRAIN
    if missing := [name for name in required if name not in arrays]:
        raise ValueError(f"it has no array {', '.join(missing)}")
    # Validation reads no test set, so `labelled_domain` gets the training set twice.
    names = [name for name in ("train", "test") if f"x_{name}" in arrays]
    inputs = clean_inputs(
        {f"x_{name}": arrays[f"x_{name}"] for name in names}, settings.pixel_range
    )
    if (shape := inputs[0].shape[1:]) != inputs[-1].shape[1:]:
        raise ValueError(f"x_train holds {shape} inputs, x_test {inputs[-1].shape[1:]}")
    splits = [
        Split(x, clean_labels(f"y_{name}", arrays[f"y_{name}"], len(x)))
        for name, x in zip(names, inputs, strict=True)
    ]
    test = splits[-1] if has_test or settings.validation else None
    domain = labelled_domain(splits[0], test, settings, "y_train and y_test")
    if "class_names" in arrays:
        (given,) = cleaned([as_text(arrays["class_names"]).ravel()], settings.labels, "class_names")
        return _named(domain, tuple(given.tolist()), splits[0].labels)
    return domain


def _named(domain: Domain, names: tuple[str, ...], labels: np.ndarray) -> Domain:
    values = domain.class_names
    if len(set(names)) == len(names):
        if set(values) <= set(names):
            return domain.matched_to(tuple(n for n in names if n in values), "y_train", "it")
        if labels.dtype.kind != "U" and len(names) == len(values):
            return replace(domain, class_names=names)
        # The labels index a longer list of names. Without a 0, they might count from 1.
        if labels.dtype.kind != "U" and labels.min() == 0 and labels.max() < len(names):
            return replace(domain, class_names=tuple(names[int(value)] for value in values))
    raise ValueError(
        f"class_names must name each of the {len(values)} classes {list(values[:10])} once, "
        f"but has {len(set(names))} different names among {len(names)}"
    )
