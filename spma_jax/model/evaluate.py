"""Scores a model on labelled data, and shows its worst mistakes."""

import collections
from dataclasses import dataclass

import numpy as np

from spma_jax.data.arrays import Split
from spma_jax.model import pages
from spma_jax.model.class_figures import class_figures
from spma_jax.model.labelled import Labelled
from spma_jax.model.learning.calibration import calibration_error
from spma_jax.model.loaded import Loaded
from spma_jax.storage.records import Json

_MOST_PICTURES = 48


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
        by_class = class_figures(names[:count], labels, guesses)
        recalls = [own["recall"] for own in by_class["classes"].values() if own["images"]]
        error = calibration and calibration_error(confidence, guesses == labels)
        figures = {
            "images": len(labels),
            "learned_left_out": learned,
            "accuracy": float(np.mean(guesses == labels)),
            "balanced_accuracy": float(np.mean(recalls)),
            "calibration_error": error,
            **by_class,
            "unknown_classes": dict(
                collections.Counter(names[k] for k in split.labels if k >= count)
            ),
        }
        return cls(figures, known, guesses, gaps, names)

    def page(self) -> str:
        """Returns an HTML page of the figures, and the mistakes that the model was surest of."""
        known, gaps = self._known, self._gaps
        wrong = np.flatnonzero(self._guesses != known.labels)
        names = np.array(self._names, object)
        mistakes = [
            pages.card(
                known, row, label=names[known.labels[row]], predicted=names[self._guesses[row]]
            )
            for row in wrong[np.argsort(-gaps[wrong], kind="stable")][:_MOST_PICTURES]
        ]
        return pages.rendered("mistakes.html", **self.figures, mistakes=mistakes, wrong=len(wrong))


def embed(model: Loaded, data: Labelled) -> dict[str, np.ndarray]:
    """Returns the features of every image of the source, with its class, path and split."""
    domain = data.whole(model)
    splits = {"train": domain.train, "test": domain.test}
    parts = [
        {
            "features": model.features(split.inputs),
            "labels": np.array(domain.class_names)[split.labels],
            "paths": np.array(data.with_paths(split, name).paths, str),
            "splits": np.full(len(split.labels), name),
        }
        for name, split in splits.items()
        if len(split.labels)
    ]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
