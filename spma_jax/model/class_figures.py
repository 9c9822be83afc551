"""Counts each class's hits and commonest confusions."""

import collections
from collections.abc import Sequence

import numpy as np

from spma_jax.storage.records import Json

_MOST_CONFUSIONS = 10


def class_figures(names: Sequence[str], labels: np.ndarray, guesses: np.ndarray) -> Json:
    """Returns the `classes` with their examples, recall and precision, and the `confusions`."""
    is_wrong = guesses != labels
    sizes, guessed, hits = (
        np.bincount(values, minlength=len(names)).tolist()
        for values in (labels, guesses, labels[~is_wrong])
    )
    wrong = collections.Counter(zip(labels[is_wrong], guesses[is_wrong], strict=True))
    return {
        "classes": {
            name: {"images": size, "recall": _share(hit, size), "precision": _share(hit, called)}
            for name, size, called, hit in zip(names, sizes, guessed, hits, strict=True)
        },
        "confusions": [
            {"label": names[label], "predicted": names[guess], "images": images}
            for (label, guess), images in wrong.most_common(_MOST_CONFUSIONS)
        ],
    }


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None
