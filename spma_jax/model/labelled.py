"""Reads labelled data for a model: a source, or the inputs and labels that a program holds."""

import logging
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from spma_jax.data.arrays import Domain, Split
from spma_jax.data.conventions import clean_labels
from spma_jax.data.labels import matched
from spma_jax.data.readers.listing import composed
from spma_jax.data.selection import labelled_domain, selected
from spma_jax.data.sources import read_more
from spma_jax.model.loaded import Loaded
from spma_jax.settings.run import DataSettings
from spma_jax.system.errors import UsageError

logger = logging.getLogger(__name__)


class Unlearned(NamedTuple):
    """The examples that a model can be judged on."""

    split: Split  # Labels past the model's classes are of classes that it lacks.
    names: tuple[str, ...]
    learned: int | None  # how many were left out; None if the model cannot tell


class Labelled(NamedTuple):
    data: Any  # a source's name or path, or else inputs as `Model.preprocess` takes them
    labels: Iterable[Any] | None = None  # the class name of each such input

    def __str__(self) -> str:
        return os.fspath(self.data) if self._is_source else "the given inputs"

    @property
    def _is_source(self) -> bool:
        return isinstance(self.data, str | os.PathLike)

    def domain(self, model: Loaded, settings: DataSettings) -> Domain:
        """Reads the data, with the model's spelling of the classes that it knows."""
        domain = self._read(model, settings)
        names = matched(domain.class_names, model.file.class_names, settings.labels, self)
        return replace(domain, class_names=names)

    def whole(self, model: Loaded) -> Domain:
        """Every image. The test set is empty, unless the source has one of its own."""
        every: Any = dict(test_share=0.0, train_per_class=0, test_per_class=0, validation=False)
        # A test image that repeats a training image is as good as any, unless it was learned.
        return self.domain(model, replace(model.settings.data, group_equal=False, **every))

    def to_score(self, model: Loaded) -> Unlearned:
        """The test set, or with none every image, but not those that the model has learned."""
        domain, file = self.whole(model), model.file
        domain = after_known(domain, known := file.class_names)
        name = "test" if len(domain.test.labels) else "train"
        split = self.with_paths(getattr(domain, name), name)
        if split.labels.min() >= len(known):
            strangers = list(domain.class_names[len(known) :][:10])
            raise UsageError(f"{self} has only classes that the model lacks: {strangers}")
        is_learned = np.zeros(len(split.labels), bool)
        if file.learned:
            is_learned = file.learned.has(split.digested())
        if (is_learned | (split.labels >= len(known))).all():
            raise UsageError(
                f"the model has learned all {is_learned.sum():,} examples in {self}, "
                "so they say nothing about it. Give examples that it has not seen."
            )
        if is_learned.any():
            logger.warning(f"{self}: left out {is_learned.sum():,} examples that were learned")
            split = split.take(np.flatnonzero(~is_learned))
        if not file.knows_all_learned:
            logger.warning(cannot_tell(model))
        count = int(is_learned.sum()) if file.knows_all_learned else None
        return Unlearned(split, domain.class_names, count)

    def with_paths(self, split: Split, name: str) -> Split:
        """Rows that are no files are named by their split and index."""
        if split.paths is not None:
            return split
        return replace(split, paths=np.array([f"{name}:{row}" for row in range(len(split.labels))]))

    def _read(self, model: Loaded, settings: DataSettings) -> Domain:
        if self._is_source != (self.labels is None):
            raise UsageError("give either a source alone, or inputs together with their labels")
        if self.labels is None:
            return read_more(str(self), settings, model.file.input_shape)
        inputs = model.stored_inputs(self.data)
        try:
            labels = clean_labels("labels", np.array(list(self.labels)), len(inputs))
        except ValueError as error:
            raise UsageError(str(error)) from error
        domain = labelled_domain(Split(inputs, labels), None, settings, self)
        return selected(
            replace(domain, class_names=tuple(map(composed, domain.class_names))), settings
        )


def after_known(domain: Domain, known: tuple[str, ...]) -> Domain:
    """Relabels the data, so that the `known` classes keep their indices and any others follow."""
    new = sorted({*domain.class_names} - {*known}, key=domain.class_names.index)
    return domain.matched_to((*known, *new), "the data", "the model")


def cannot_tell(model: Loaded) -> str:
    if model.file.learned or model.file.stored.get("format_version") == 1:
        return "the model cannot tell which examples it learned in format 1, and takes them for new"
    return (
        f"without {model.file.private_name}, the model cannot tell which examples it has learned, "
        "and takes all for new"
    )
