"""Sorts predictions by class: onto a page, or as copies of the photos into folders."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from spma_jax.model import pages
from spma_jax.model.loaded import Loaded
from spma_jax.model.predict import Prediction, as_examples
from spma_jax.system import files

UNKNOWN_FOLDER = "_unknown"

_MOST_SHOWN, _FEWEST_IN_A_CLASS = 2000, 10
# What some file system forbids or hides. A leading underscore is kept for `UNKNOWN_FOLDER`.
_UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|%]|^[._]|[. ]$')


def page(model: Loaded, predictions: Sequence[Prediction]) -> str:
    """Returns a page of the inputs by class, with a sample of each class if they are many."""
    ordered = sorted(predictions, key=lambda each: (not each.label, each.label, -_certainty(each)))
    by_class = {name: list(own) for name, own in itertools.groupby(ordered, lambda p: p.label)}
    most, groups = max(_MOST_SHOWN // len(by_class), _FEWEST_IN_A_CLASS), []
    for name, own in by_class.items():
        shown = [own[int(at)] for at in np.linspace(0, len(own) - 1, min(len(own), most)).round()]
        examples = as_examples(model, shown)
        cards = [
            pages.card(examples, row, guess=each.guesses[0], certainty=_in_words(each))
            for row, each in enumerate(shown)
        ]
        groups.append({"name": name, "count": len(own), "cards": cards})
    return pages.rendered("predictions.html", groups=groups)


def copy_photos(predictions: Sequence[Prediction], folder: Path) -> int:
    """Copies each photo into its class's folder, and returns how many were not there already.

    A name that another file has taken gets a number, and no file is replaced.
    """
    copied = 0
    for each in predictions:
        if isinstance(each.source, Path):
            own, content = folder / _folder_name(each.label), each.source.read_bytes()
            with files.writing(own):
                own.mkdir(parents=True, exist_ok=True)
            for number in itertools.count(1):
                stem = each.source.stem + (f"-{number}" if number > 1 else "")
                target = own / f"{stem}{each.source.suffix}"
                if not (target.exists() or target.is_symlink()):
                    files.write_new(target, content, each.source.stat().st_mode & 0o666)
                    copied += 1
                    break
                if target.is_file() and target.read_bytes() == content:
                    break
    return copied


def _folder_name(label: str) -> str:
    def escaped(found: re.Match[str]) -> str:
        return f"%{ord(found[0]):02X}"

    return _UNSAFE.sub(escaped, label) or UNKNOWN_FOLDER


def _certainty(prediction: Prediction) -> float:
    odds = prediction.probabilities
    return float(prediction.scores[0] if odds is None else odds[0])


def _in_words(prediction: Prediction) -> str:
    kind = "Score" if prediction.probabilities is None else "Probability"
    return f"{kind} {_certainty(prediction):.2f}"
