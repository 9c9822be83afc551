"""Scores a model on labelled data, and shows its worst mistakes."""

import base64
import collections
import io
from dataclasses import dataclass

import jinja2
import numpy as np
from PIL import Image

from spma_jax.data.arrays import Split
from spma_jax.model.labelled import Labelled
from spma_jax.model.learning.calibration import calibration_error
from spma_jax.model.loaded import Loaded
from spma_jax.storage.records import Json
from spma_jax.training.inference import features_of

_MOST_CONFUSIONS, _MOST_PICTURES, _PICTURE_SIDE = 10, 48, 160


@dataclass(frozen=True)
class Evaluation:
    figures: Json
    _known: Split
    _guesses: np.ndarray
    _gaps: np.ndarray  # of the best score over the true class's
    _names: tuple[str, ...]

    @classmethod
    def of(cls, model: Loaded, data: Labelled) -> "Evaluation":
        split, names, learned = data.to_score(model)
        count, calibration = len(model.file.class_names), model.calibration
        known = split.take(np.flatnonzero(split.labels < count))
        labels, guesses = known.labels, np.zeros_like(known.labels)
        gaps, confidence = np.zeros((2, len(labels)))
        for rows, scores in model.scores_in_blocks(known.inputs):
            guesses[rows] = scores.argmax(1)
            gaps[rows] = scores.max(1) - scores[np.arange(len(rows)), labels[rows]]
            if calibration:
                confidence[rows] = calibration.probabilities(scores).max(1)
        sizes, guessed, hits = (
            np.bincount(values, minlength=count).tolist()
            for values in (labels, guesses, labels[guesses == labels])
        )
        classes = {
            name: {"images": n, "recall": _share(k, n), "precision": _share(k, called)}
            for name, n, called, k in zip(names, sizes, guessed, hits, strict=False)
        }
        wrong = collections.Counter(
            zip(labels[guesses != labels], guesses[guesses != labels], strict=True)
        )
        error = calibration and calibration_error(confidence, guesses == labels)
        figures = {
            "images": len(labels),
            "learned_left_out": learned,
            "accuracy": sum(hits) / len(labels),
            "balanced_accuracy": float(
                np.mean([k / n for k, n in zip(hits, sizes, strict=True) if n])
            ),
            "calibration_error": error,
            "classes": classes,
            "confusions": [
                {"label": names[label], "predicted": names[guess], "images": images}
                for (label, guess), images in wrong.most_common(_MOST_CONFUSIONS)
            ],
            "unknown_classes": dict(
                collections.Counter(names[k] for k in split.labels if k >= count)
            ),
        }
        return cls(figures, known, guesses, gaps, names)

    def page(self) -> str:
        """Returns an HTML page of the figures, and the mistakes that the model was surest of."""
        known, gaps = self._known, self._gaps
        wrong = np.flatnonzero(self._guesses != known.labels)
        assert known.paths is not None
        mistakes = [
            {
                "picture": _picture(np.asarray(known.inputs[row : row + 1])[0]),
                "path": known.paths[row],
                "label": self._names[known.labels[row]],
                "predicted": self._names[self._guesses[row]],
            }
            for row in wrong[np.argsort(-gaps[wrong], kind="stable")][:_MOST_PICTURES]
        ]
        loader = jinja2.PackageLoader("spma_jax.model", ".")
        pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
        template = pages.get_template("mistakes.html")
        return template.render(**self.figures, mistakes=mistakes, wrong=len(wrong))


def embed(model: Loaded, data: Labelled) -> dict[str, np.ndarray]:
    """Returns the features of every image of the source, with its class, path and split."""
    domain = data.whole(model)
    splits = {"train": domain.train, "test": domain.test}
    parts = [
        {
            "features": features_of(model.scorer.state.network, model.as_data(split.inputs)),
            "labels": np.array(domain.class_names)[split.labels],
            "paths": np.array(data.with_paths(split, name).paths, str),
            "splits": np.full(len(split.labels), name),
        }
        for name, split in splits.items()
        if len(split.labels)
    ]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _picture(pixels: np.ndarray) -> str:
    """Returns the image as a JPEG in base64, or no text for a feature row."""
    if pixels.ndim != 3:
        return ""
    image, file = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels), io.BytesIO()
    image.resize((_PICTURE_SIDE * image.width // image.height, _PICTURE_SIDE)).save(file, "JPEG")
    return base64.b64encode(file.getvalue()).decode()
