"""Reads labelled data for a model: a source, or the inputs and labels that a program holds."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from spma_jax.config.settings import DataSettings
from spma_jax.data.arrays import Domain, Split
from spma_jax.data.conventions import clean_labels
from spma_jax.data.listing import composed
from spma_jax.data.selection import labelled_domain, selected
from spma_jax.data.sources import read_more
from spma_jax.deploy.loaded import Loaded
from spma_jax.errors import UsageError


class Labelled(NamedTuple):
    data: Any  # a source's name or path, or else inputs as `Model.preprocess` takes them
    labels: Iterable[Any] | None = None  # the class name of each such input

    def __str__(self) -> str:
        return os.fspath(self.data) if self._is_source else "the given inputs"

    @property
    def _is_source(self) -> bool:
        return isinstance(self.data, str | os.PathLike)

    def domain(self, model: Loaded, settings: DataSettings) -> Domain:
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

    def whole(self, model: Loaded) -> Domain:
        """Every image. The test set is empty, unless the source has one of its own."""
        every: Any = dict(test_share=0.0, train_per_class=0, test_per_class=0, validation=False)
        return self.domain(model, replace(model.settings.data, **every))

    def to_score(self, model: Loaded) -> tuple[Split, tuple[str, ...]]:
        """The test set, or with none every image. Labels past the model's classes are unknown."""
        domain, known = self.whole(model), model.file.class_names
        names = (*known, *(name for name in domain.class_names if name not in known))
        domain = domain.matched_to(names, str(self), "the model")
        split = domain.test if len(domain.test.labels) else domain.train
        if split.labels.min() >= len(known):
            raise UsageError(
                f"{self} has only classes that the model lacks: {list(names[len(known) :][:10])}"
            )
        return self.with_paths(split, "test" if split is domain.test else "train"), names

    def with_paths(self, split: Split, name: str) -> Split:
        """Rows that are no files are named by their split and index."""
        if split.paths is not None:
            return split
        return replace(split, paths=np.array([f"{name}:{row}" for row in range(len(split.labels))]))
