"""Scores a model before and after an update, with the examples that it has learned apart."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from spma_jax.data.arrays import Domain, Split
from spma_jax.model.labelled import Labelled, after_known
from spma_jax.model.loaded import Loaded

logger = logging.getLogger(__name__)

_MOST_LEARNED = 1000  # that are scored, as a sample of them all


class Score(NamedTuple):
    source: str  # with a word on whether the images were learned
    images: int
    before: float
    after: float


class Check(NamedTuple):
    source: str
    split: Split  # labelled as the updated model is
    may_be_learned: bool = False  # beyond what the model's record says

    @classmethod
    def of_update(cls, source: str, domain: Domain) -> "Check":
        return cls(source, domain.scorable().test)

    @classmethod
    def read(cls, source: str, model: Loaded, names: tuple[str, ...]) -> "Check":
        """Reads the test set of earlier data, or else all of it, for a model with those classes."""
        if model.file.knows_all_learned:
            domain = Labelled(source).whole(model)
        else:  # The run's own hold-out is then all that is known to be unlearned.
            data = replace(model.settings.data, train_per_class=0, test_per_class=0)
            domain = Labelled(source).domain(model, replace(data, validation=False))
        may_be_learned = domain.is_reserve or not len(domain.test.labels)
        domain = after_known(domain, names).scorable()
        if lacking := len(domain.class_names) - len(names):
            logger.warning(f"{source}: left out {lacking} classes that the model lacks")
        split = domain.test.take(np.flatnonzero(domain.test.labels < len(names)))
        return cls(source, split, may_be_learned and not model.file.knows_all_learned)

    def scores(self, before: Loaded, after: Loaded) -> Iterator[Score]:
        record, rows = after.file.learned, np.arange(len(self.split.labels))
        assert record is not None
        is_learned = record.has(self.split.digested())
        sample = np.random.RandomState(0).permutation(rows[is_learned])[:_MOST_LEARNED]
        parts = {
            self.source + (" (may be learned)" if self.may_be_learned else ""): rows[~is_learned],
            f"{self.source} (learned)": np.sort(sample),
        }
        for name, own in parts.items():
            if len(own):
                split = self.split.take(own)
                yield Score(name, len(own), _accuracy(before, split), _accuracy(after, split))


def _accuracy(model: Loaded, split: Split) -> float:
    blocks = model.scores_in_blocks(split.inputs)
    hits = sum(np.sum(scores.argmax(1) == split.labels[rows]) for rows, scores in blocks)
    return float(hits / len(split.labels))
