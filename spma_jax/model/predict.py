"""Classifies files."""

import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from spma_jax.data.readers.folders import DECODING_THREADS
from spma_jax.data.readers.listing import Finder
from spma_jax.data.readers.numpy_files import mapped
from spma_jax.model.loaded import Loaded
from spma_jax.system.errors import UsageError
from spma_jax.system.messages import progress_bar
from spma_jax.training.inference import chunk_size

logger = logging.getLogger(__name__)


class Predictions(NamedTuple):
    rows: list[tuple[Any, ...]]
    failures: list[str]


def predict(
    model: Loaded, locations: Sequence[str], top: int = 0, reject: bool = False
) -> Predictions:
    """Classifies the inputs at `locations`: images, folders of them, or .npy files.

    A row has the path, label and score, and with `top` the probability and rank.
    """
    if top or reject:
        model.calibration()  # Its absence or weakness shows once, and before any work.
    found = Predictions([], [])
    items = [item for location in locations for item in _items(model, location, found.failures)]
    size = chunk_size(model.file.input_shape)

    def read(item: tuple[str, Any]) -> np.ndarray | str:
        name, source = item
        try:
            return model.stored_input(source)
        except ValueError as error:
            return str(error) if name in str(error) else f"{name}: {error}"

    waiting = iter(progress_bar(items, "predicting", unit="image"))
    with ThreadPoolExecutor(DECODING_THREADS) as pool:
        while chunk := list(itertools.islice(waiting, size)):
            results = list(zip((name for name, _ in chunk), pool.map(read, chunk), strict=True))
            found.failures.extend(result for _, result in results if isinstance(result, str))
            if readable := [pair for pair in results if not isinstance(pair[1], str)]:
                names, inputs = zip(*readable, strict=True)
                # Padding keeps one compiled shape.
                rows = model.rows(np.stack(inputs)[np.arange(size) % len(inputs)], cached=False)
                found.rows.extend(_table(model, names, rows, top, reject))
    return found


def _table(model: Loaded, names: Sequence[str], rows: Any, top: int, reject: bool) -> Iterator[Any]:
    scores, familiarity = model.assess(rows) if reject else (model.row_scores(rows), np.zeros(0))
    calibration: Any = model.file.calibration
    threshold = calibration.threshold if reject else 0
    probabilities = calibration.probabilities(scores).astype(np.float32) if top else scores
    for row, name in enumerate(names):
        is_known = not reject or familiarity[row] >= threshold
        for rank, best in enumerate(np.argsort(-scores[row], kind="stable")[: top or 1], 1):
            label = model.file.class_names[best] if is_known else ""
            yield name, label, scores[row, best], *((probabilities[row, best], rank) if top else ())


def _is_one_input(shape: tuple[int, ...], expected: tuple[int, ...]) -> bool:
    """Three axes are one image with channels, unless they can only be a stack of grey ones."""
    if len(expected) == 1 or len(shape) != 3:
        return len(shape) < min(len(expected) + 1, 3)
    if shape[2] in (1, 3):
        return True
    return (shape[2] == 4 and shape[1:] != expected[:2]) or shape[0] == expected[2] == 3


def _items(model: Loaded, location: str, failures: list[str]) -> Iterator[tuple[str, Any]]:
    """Yields each input's name in the CSV, and its path or array."""
    path = Path(os.path.expanduser(location))
    try:
        if path.is_dir():
            images = (finder := Finder(failures)).images(path)
            finder.report(path)
            if not images:
                raise UsageError(f"{path} holds no image")
            yield from ((str(image), image) for image in images)
        elif path.suffix.lower() == ".npy":
            array = mapped(path)
            if _is_one_input(array.shape, model.file.input_shape):
                yield location, array
            else:
                if array.ndim == 3 and len(array) in (3, 4):  # They might have been channels.
                    logger.warning(f"{location} is read as {len(array)} grey images")
                yield from ((f"{location}:{index}", row) for index, row in enumerate(array))
        else:
            yield location, path
    except (UsageError, OSError) as error:
        failures.append(str(error))
