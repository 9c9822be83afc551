"""Classifies the inputs in files."""

import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from spma_jax.data.arrays import Split
from spma_jax.data.readers.listing import Finder
from spma_jax.data.readers.numpy_files import mapped
from spma_jax.data.readers.text_tables import unlabelled_texts
from spma_jax.data.texts import unusable
from spma_jax.model.inputs import Example, is_one_input
from spma_jax.model.learning.calibration import required
from spma_jax.model.loaded import Loaded
from spma_jax.system import threads
from spma_jax.system.errors import UsageError
from spma_jax.system.messages import progress_bar
from spma_jax.training.extraction import CHUNKS_IN_A_FILE

logger = logging.getLogger(__name__)


class Prediction(NamedTuple):
    name: str  # its path, with any row or line
    source: Example  # that path, array or text
    guesses: list[str]  # the best classes
    scores: np.ndarray  # theirs
    probabilities: np.ndarray | None  # theirs, if the model is calibrated
    familiarity: float
    is_known: bool

    @property
    def label(self) -> str:
        return self.guesses[0] if self.is_known else ""


class Predictions(NamedTuple):
    found: list[Prediction]
    failures: list[str]

    def table(self, *, is_ranked: bool, rejects: bool, has_texts: bool) -> list[list[object]]:
        """Returns the heading and the rows of the CSV."""
        shown = dict(probability=is_ranked, rank=is_ranked, best_guess=rejects, text=has_texts)
        heading = ["path", "label", "score", *filter(shown.get, shown)]
        rows: list[list[object]] = [[*heading]]
        for each in self.found:
            for place, guess in enumerate(each.guesses):
                cells = {
                    "path": each.name,
                    "label": guess if each.is_known else "",
                    "score": each.scores[place],
                    "probability": None
                    if each.probabilities is None
                    else each.probabilities[place],
                    "rank": place + 1,
                    "best_guess": guess,
                    "text": each.source,
                }
                rows.append([cells[name] for name in heading])
        return rows


def predict(
    model: Loaded, locations: Sequence[str], top: int = 1, keep: float | None = None
) -> Predictions:
    """Classifies images, folders of them or .npy files, or for a model of texts their files.

    With `keep`, it rejects at the threshold that lets that share of known examples through.
    """
    threshold = -np.inf if keep is None else required(model.calibration).threshold(keep)
    found = Predictions([], [])
    items = [item for location in locations for item in _items(model, location, found.failures)]
    for readable, inputs in _blocks(model, items, found.failures):
        scores, by_class = model.assess(inputs, cached=True)
        best = np.argsort(-scores, axis=1, kind="stable")[:, :top]
        odds = model.calibration.probabilities(scores).astype("f") if model.calibration else None
        for row, ((name, source), fit) in enumerate(zip(readable, by_class.max(1), strict=True)):
            guesses = [model.file.class_names[label] for label in best[row]]
            values = scores[row, best[row]], None if odds is None else odds[row, best[row]]
            found.found.append(Prediction(name, source, guesses, *values, fit, fit >= threshold))
    return found


def as_examples(model: Loaded, predictions: Sequence[Prediction]) -> Split:
    """Returns the inputs of a few predictions, read once more. Texts are left as they are."""
    names, count = np.array([each.name for each in predictions], object), len(predictions)
    sources = [each.source for each in predictions]
    if model.form.tokenizer or not count:
        return Split(np.zeros((count, 0)), np.zeros(count), names, texts=np.array(sources, object))
    inputs = np.stack([*threads.in_parallel(model.form.one, sources)])
    return Split(inputs, np.zeros(count), names)


def _blocks(
    model: Loaded, items: list[tuple[str, Example]], failures: list[str]
) -> Iterator[tuple[list[tuple[str, Example]], np.ndarray]]:
    """Yields some readable items at a time, with their stored inputs."""
    size, tokenizer = CHUNKS_IN_A_FILE * model.chunk_size, model.form.tokenizer

    def read(item: tuple[str, Example]) -> np.ndarray | str:
        name, source = item
        try:
            return model.form.one(source)
        except ValueError as error:
            return str(error) if name in str(error) else f"{name}: {error}"

    def check(item: tuple[str, Example]) -> str | None:
        return f"{item[0]} {problem}" if (problem := unusable(item[1])) else None

    # The next images are decoded while the network takes these.
    results = map(check, items) if tokenizer else threads.in_parallel(read, items, ahead=size)
    decoded = zip(items, results, strict=True)
    waiting = iter(progress_bar(decoded, "predicting", len(items), unit="input"))
    while block := list(itertools.islice(waiting, size)):
        failures.extend(result for _, result in block if isinstance(result, str))
        if readable := [pair for pair in block if not isinstance(pair[1], str)]:
            own, inputs = zip(*readable, strict=True)
            names, sources = zip(*own, strict=True)
            yield list(own), tokenizer(sources, names) if tokenizer else np.stack(inputs)


def _items(model: Loaded, location: str, failures: list[str]) -> Iterator[tuple[str, Example]]:
    """Yields each input's name in the CSV, and its path, array or text."""
    path = Path(os.path.expanduser(location))
    try:
        if model.form.tokenizer:
            yield from unlabelled_texts(path)
        elif path.is_dir():
            images = (finder := Finder(failures)).images(path)
            finder.report(path)
            if not images:
                raise UsageError(
                    f"{path} holds no image. Give a folder of photos, such as JPEG or PNG files."
                )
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
