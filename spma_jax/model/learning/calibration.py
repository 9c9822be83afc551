"""Turns scores into probabilities, and tells known classes from none, by held-out examples.

Only each example's few best scores are stored. So an update that trains no network can rescale
them and add those of its own examples, with no earlier image.
"""

import functools
import logging
from dataclasses import dataclass, fields, replace

import numpy as np
import scipy

from spma_jax.data.arrays import digest_keys, places_in_class
from spma_jax.method import Drawn
from spma_jax.storage.records import Json
from spma_jax.system.errors import UsageError

logger = logging.getLogger(__name__)

KEPT_SHARE = 0.95  # of the images of known classes, by the threshold
FEW_EXAMPLES = 20  # Fewer have no 5% quantile.
MOST_EXAMPLES = 2000

_RIVALS = 8
_NO_RIVAL = -1e30  # JSON has no infinity.


@dataclass(frozen=True, eq=False)
class Calibration:
    labels: np.ndarray  # (n,)
    margins: np.ndarray  # the best other classes' scores and then the rest's mean, minus the own
    familiarity: np.ndarray  # (n,): as any class
    own_familiarity: np.ndarray  # (n,): as the true class
    examples: np.ndarray  # (n,): `tags` of those that were learned afterwards, and else 0

    @classmethod
    def of(
        cls,
        scores: np.ndarray,
        familiarity: np.ndarray,
        labels: np.ndarray,
        digests: np.ndarray | None = None,
    ) -> "Calibration | None":
        """Returns it for the (n, classes) values of examples that the model has not learned."""
        labels = np.asarray(labels)
        is_own = labels[:, None] == np.arange(scores.shape[1])
        own = scores[is_own].astype(np.float64)
        is_known = np.isfinite(own)
        others = np.where(is_own, -np.inf, scores)[is_known] - own[is_known, None]
        others = np.pad(others, ((0, 0), (0, _RIVALS)), constant_values=-np.inf)
        best, rest = np.hsplit(-np.partition(-others, _RIVALS), [_RIVALS])
        counts = np.isfinite(rest).sum(1)
        mean = np.where(
            counts, rest.sum(1, where=np.isfinite(rest)) / np.maximum(counts, 1), -np.inf
        )
        margins = np.maximum(np.column_stack([-np.sort(-best), mean]), _NO_RIVAL)
        fits = familiarity.max(1)[is_known], familiarity[is_own][is_known]
        examples = np.zeros(len(labels), np.int64) if digests is None else tags(digests)
        return joined(cls(labels[is_known], margins, *fits, examples[is_known]))

    @classmethod
    def from_json(cls, stored: Json | None) -> "Calibration | None":
        if not stored:
            return None
        stored = {"own_familiarity": stored["familiarity"]} | stored  # Format 1 has none.
        stored = {"examples": [0] * len(stored["labels"])} | stored  # The private file has them.
        columns = {name: np.array(rows) for name, rows in stored.items()}
        # Earlier models lack the last column, with the mean of the further classes.
        lacking = (0, 0), (0, _RIVALS + 1 - columns["margins"].shape[1])
        columns["margins"] = np.pad(columns["margins"], lacking, constant_values=_NO_RIVAL)
        return cls(**columns)

    def take(self, rows: np.ndarray) -> "Calibration":
        return Calibration(*(column[rows] for column in self._columns().values()))

    def _columns(self) -> dict[str, np.ndarray]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def covers(self, classes: int) -> bool:
        """Returns True if it has examples of so many classes. Some cannot speak for the others."""
        return len(np.unique(self.labels)) == classes

    def without(self, is_kept: np.ndarray) -> "Calibration | None":
        """Returns it for a model that keeps only some of its classes."""
        kept = self.take(is_kept[self.labels])
        # An example may have been most familiar as a class that goes. Which one is not stored, so
        # the share of the examples that this is likely to affect falls back on its own class.
        share = (~is_kept).sum() / (len(is_kept) - 1)
        affected = np.random.RandomState(0).rand(len(kept.labels)) < share
        kept.familiarity[affected] = kept.own_familiarity[affected]
        return joined(replace(kept, labels=(np.cumsum(is_kept) - 1)[kept.labels]))

    def without_examples(self, digests: np.ndarray) -> "Calibration | None":
        return joined(self.take(~np.isin(self.examples, tags(digests))))

    def carried(self, before: Drawn | None, after: Drawn | None) -> "Calibration":
        """Returns it for the scores after a change, given both models' scores of made-up examples.

        Those examples are too easy to calibrate on, but they show how the temperature has changed.
        """
        if before is None or after is None or min(before[0].shape[1], after[0].shape[1]) < 2:
            return self
        old, new = (Calibration.of(scores, scores, y) for scores, y in (before, after))
        assert old is not None and new is not None
        scaled = self.margins * new.temperature / old.temperature
        return replace(self, margins=np.where(self.margins > _NO_RIVAL, scaled, _NO_RIVAL))

    @functools.cached_property
    def temperature(self) -> float:
        """The temperature of least cross-entropy. Platt's targets keep it above 0."""
        margins = self.margins[self.margins[:, 0] > _NO_RIVAL]
        if not len(margins) or not (scale := np.abs(margins[:, 0]).mean()):
            return 1.0
        logits, doubt = np.pad(margins, ((0, 0), (1, 0))) / scale, 1 / (len(margins) + 2)
        # The last column stands for all further classes, also those that have come since.
        copies = np.append(np.zeros(_RIVALS + 1), np.log(max(self.labels.max() - _RIVALS, 1)))

        def loss(log_temperature: float) -> float:
            logs = scipy.special.log_softmax(logits / np.exp(log_temperature) + copies, axis=1)
            return -np.mean((1 - doubt) * logs[:, 0] + doubt * logs[:, 1])

        return float(scale * np.exp(scipy.optimize.minimize_scalar(loss, bounds=(-8, 8)).x))

    def threshold(self, keep: float = KEPT_SHARE) -> float:
        """Returns the familiarity that such a share of the known classes' examples reach."""
        return float(np.quantile(self.familiarity, 1 - keep, method="weibull"))

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        # For a single row, SciPy's softmax would take a quarter of the whole call.
        odds = np.exp((np.float64(scores) - scores.max(1, keepdims=True)) / self.temperature)
        return odds / odds.sum(1, keepdims=True)


def tags(digests: np.ndarray) -> np.ndarray:
    """Returns a number for each example, which is small enough for any reader of JSON."""
    return (digest_keys(digests) >> 12).astype(np.int64)


def required(calibration: Calibration | None) -> Calibration:
    """Returns a model's calibration, or raises an error that says how to give it one."""
    if not calibration:
        raise UsageError(
            "the model is not calibrated, or its network has been trained further since. Give it "
            "labelled examples that it has not learned: model = model.calibrate(x, y), or "
            "spma-jax edit MODEL --calibrate=SOURCE --output=NEW_MODEL"
        )
    if (count := len(calibration.labels)) < FEW_EXAMPLES:
        logger.warning(
            f"the model is calibrated on only {count} examples, and so only roughly. `edit "
            "--calibrate` takes more."
        )
    return calibration


def as_json(calibration: Calibration | None) -> Json | None:
    return {name: a.tolist() for name, a in calibration._columns().items()} if calibration else None


def joined(*parts: Calibration | None) -> Calibration | None:
    """Returns all examples of the parts, or an even sample of them, or None if there are none."""
    present = [part for part in parts if part and len(part.labels)]
    if not present:
        return None
    columns = zip(*(part._columns().values() for part in present), strict=True)
    whole = Calibration(*map(np.concatenate, columns))
    return whole.take(even_sample(whole.labels))


def even_sample(labels: np.ndarray) -> np.ndarray:
    order = np.random.RandomState(0).permutation(len(labels))
    order = order[np.argsort(places_in_class(labels[order]), kind="stable")]
    return np.sort(order[:MOST_EXAMPLES])


def calibration_error(confidence: np.ndarray, correct: np.ndarray, bins: int = 10) -> float:
    """Returns the mean gap between the top probability and the accuracy, over equal bins."""
    bin_of = np.minimum(confidence * bins, bins - 1).astype(int)
    return float(np.abs(np.bincount(bin_of, correct - confidence)).sum() / len(correct))
