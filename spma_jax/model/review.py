"""Finds a source's likely mislabels and weak classes, and the inputs most worth a label."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spma_jax.data.arrays import Split, places_in_class
from spma_jax.method import Method
from spma_jax.methods import Lda
from spma_jax.model import pages
from spma_jax.model.fitting import fit
from spma_jax.model.labelled import Labelled
from spma_jax.model.learning.cross_validation import folds_of
from spma_jax.model.loaded import Loaded
from spma_jax.model.predict import Prediction, as_examples
from spma_jax.storage.records import Json
from spma_jax.system.errors import UsageError

_SUSPECTED_SHARE, _FEWEST_SUSPECTS, _MOST_SUSPECTS = 0.05, 48, 1000
_FEW_EXAMPLES, _WEAKNESS = 10, 0.1
_MOST_TO_LABEL, _MOST_UNFAMILIAR = 48, 12
_AS_THEY_ARE = {"calibrate": False, "data.standardize": "never"}
_SCORES_AT_ONCE = 2**23


class Review(NamedTuple):
    """Each example's result under a head that learned the other folds."""

    examples: Split
    names: tuple[str, ...]
    method: str
    guesses: np.ndarray  # -1 for a class's only example
    gaps: np.ndarray  # of the best score over the label's

    @classmethod
    def of(cls, model: Loaded, data: Labelled) -> "Review":
        """Cross-validates the model's head on its features, or LDA if its own needs training."""
        domain, is_own = data.whole(model), model.learner.keeps_only_sums
        examples = data.with_paths(domain.train, "train")
        if len(domain.test.labels):
            examples = examples.joined(data.with_paths(domain.test, "test"))
        folds = folds_of(examples.labels, np.asarray(examples.digested().digests))
        if len(domain.class_names) < 2 or folds.max() < 1:
            raise UsageError(f"{data} needs two classes to review, and two examples of one of them")
        method = model.learner.method if is_own else Lda()
        found = _left_out(method, model.features(examples.inputs), examples.labels, folds)
        return cls(examples, domain.class_names, model.file.method if is_own else "lda", *found)

    @property
    def accuracy(self) -> float:
        return float((self.guesses == self.examples.labels)[self.guesses >= 0].mean())

    @property
    def disagreements(self) -> np.ndarray:
        """The examples that were taken for another class, the surest first."""
        rows = np.flatnonzero((self.guesses >= 0) & (self.guesses != self.examples.labels))
        return rows[np.argsort(-self.gaps[rows], kind="stable")]

    @property
    def suspects(self) -> np.ndarray:
        """Those of them that the page lists."""
        count = np.clip(_SUSPECTED_SHARE * len(self.guesses), _FEWEST_SUSPECTS, _MOST_SUSPECTS)
        return self.disagreements[: int(count)]

    def classes(self) -> list[Json]:
        """Returns each class's figures, the weakest first."""
        labels, whole = self.examples.labels, self.accuracy
        taken_for = collections.defaultdict(list)
        for row in self.disagreements:
            taken_for[labels[row]].append(self.names[self.guesses[row]])
        sizes, scored = np.bincount(labels).tolist(), np.bincount(labels, self.guesses >= 0)
        found = []
        for label, name in enumerate(self.names):
            accuracy = 1 - len(taken_for[label]) / scored[label] if scored[label] else None
            rival, count = (collections.Counter(taken_for[label]).most_common(1) or [("", 0)])[0]
            is_weak = accuracy is None or accuracy < whole - _WEAKNESS
            own = {"name": name, "examples": sizes[label], "accuracy": accuracy}
            own["taken_for"] = f"{rival} ({count})" if count else ""
            found.append(own | {"needs_more": is_weak or sizes[label] < _FEW_EXAMPLES})
        return sorted(found, key=lambda own: own["accuracy"] or 0)

    def page(self, model: Loaded, unlabelled: Sequence[Prediction]) -> str:
        """Returns the page. The `unlabelled` inputs have the model's two best guesses each."""

        def cards(predictions: Sequence[Prediction]) -> list[Json]:
            shown = as_examples(model, predictions)
            return [pages.card(shown, row, guesses=p.guesses) for row, p in enumerate(predictions)]

        names, labels = np.array(self.names, object), self.examples.labels
        unfamiliar = sorted((p for p in unlabelled if not p.is_known), key=lambda p: p.familiarity)
        return pages.rendered(
            "review.html",
            examples=len(labels),
            method=self.method,
            accuracy=self.accuracy,
            disagreements=len(self.disagreements),
            suspects=[
                pages.card(
                    self.examples, row, label=names[labels[row]], predicted=names[self.guesses[row]]
                )
                for row in self.suspects
            ],
            classes=self.classes(),
            to_label=cards(close_calls([p for p in unlabelled if p.is_known])),
            unfamiliar=cards(unfamiliar[:_MOST_UNFAMILIAR]),
        )


def close_calls(predictions: Sequence[Prediction]) -> list[Prediction]:
    """Returns those whose two best scores are closest, with one for each pair of classes first."""
    ordered = sorted(predictions, key=lambda each: each.scores[0] - each.scores[-1])
    ordered = ordered[: 3 * _MOST_TO_LABEL]
    pairs = np.array([repr(sorted(each.guesses)) for each in ordered])
    order = np.argsort(places_in_class(pairs), kind="stable")
    return [ordered[index] for index in order[:_MOST_TO_LABEL]]


def _left_out(
    method: Method, features: np.ndarray, labels: np.ndarray, folds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    guesses, gaps = np.full(len(labels), -1), np.zeros(len(labels))
    for fold in np.unique(folds[folds >= 0]):
        head = fit(method, features[folds != fold], labels[folds != fold], config=_AS_THEY_ARE)
        known, rows = np.array(head.class_names, int), np.flatnonzero(folds == fold)
        for part in np.array_split(rows, -(-len(rows) * len(known) // _SCORES_AT_ONCE)):
            answer = head.classify(features[part])
            own = np.where(labels[part, None] == known, answer.scores, -np.inf).max(1)
            guesses[part], gaps[part] = answer.labels, answer.scores.max(1) - own
    return guesses, gaps
