"""Classifies files."""

import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from spma_jax.data.readers.listing import Finder
from spma_jax.data.readers.numpy_files import mapped
from spma_jax.model.inputs import Example, is_one_input
from spma_jax.model.learning.calibration import required
from spma_jax.model.loaded import Loaded
from spma_jax.system import threads
from spma_jax.system.errors import UsageError
from spma_jax.system.messages import progress_bar
from spma_jax.training.extraction import CHUNKS_IN_A_FILE

logger = logging.getLogger(__name__)


class Predictions(NamedTuple):
    rows: list[tuple[object, ...]]
    failures: list[str]


def predict(
    model: Loaded, locations: Sequence[str], top: int = 0, reject: bool = False
) -> Predictions:
    """Classifies the inputs at `locations`: images, folders of them, or .npy files.

    A row has the path, label and score, and with `top` the probability and rank.
    """
    if top or reject:
        required(model.calibration)  # Its absence or weakness shows once, and before any work.
    found = Predictions([], [])
    items = [item for location in locations for item in _items(model, location, found.failures)]

    def read(item: tuple[str, Example]) -> np.ndarray | str:
        name, source = item
        try:
            return model.form.one(source)
        except ValueError as error:
            return str(error) if name in str(error) else f"{name}: {error}"

    size = CHUNKS_IN_A_FILE * model.chunk_size
    # The next images are decoded while the network takes these.
    decoded = zip(items, threads.in_parallel(read, items, ahead=size), strict=True)
    waiting = iter(progress_bar(decoded, "predicting", len(items), unit="image"))
    while results := [(name, result) for (name, _), result in itertools.islice(waiting, size)]:
        found.failures.extend(result for _, result in results if isinstance(result, str))
        if readable := [pair for pair in results if not isinstance(pair[1], str)]:
            names, inputs = zip(*readable, strict=True)
            found.rows.extend(_table(model, names, np.stack(inputs), top, reject))
    return found


def _table(
    model: Loaded, names: Sequence[str], inputs: np.ndarray, top: int, reject: bool
) -> Iterator[tuple[object, ...]]:
    scores, by_class = model.assess(inputs, cached=True)
    is_known, probabilities = np.ones(len(scores), bool), scores
    if calibration := model.calibration:
        is_known = by_class.max(1) >= calibration.threshold() if reject else is_known
        probabilities = calibration.probabilities(scores).astype(np.float32) if top else scores
    for row, name in enumerate(names):
        for rank, best in enumerate(np.argsort(-scores[row], kind="stable")[: top or 1], 1):
            label = model.file.class_names[best] if is_known[row] else ""
            yield name, label, scores[row, best], *((probabilities[row, best], rank) if top else ())


def _items(model: Loaded, location: str, failures: list[str]) -> Iterator[tuple[str, Example]]:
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
            if is_one_input(array.shape, model.form.batch_shape):
                yield location, array
            else:
                if array.ndim == 3 and len(array) in (3, 4):  # They might have been channels.
                    logger.warning(f"{location} is read as {len(array)} grey images")
                yield from ((f"{location}:{index}", row) for index, row in enumerate(array))
        else:
            yield location, path
    except (UsageError, OSError) as error:
        failures.append(str(error))
