"""Reads labelled data for a model: a source, or the inputs and labels that a program holds."""

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike

from spma_jax.data.arrays import Domain, Split
from spma_jax.data.conventions import clean_labels
from spma_jax.data.labels import cleaned, matched
from spma_jax.data.readers.listing import composed
from spma_jax.data.selection import labelled_domain, selected
from spma_jax.data.sources import held, read_more
from spma_jax.model.inputs import Examples, InputForm, several
from spma_jax.model.learning.learner import Learner
from spma_jax.model.loaded import Loaded
from spma_jax.settings.run import DataSettings
from spma_jax.system import limits
from spma_jax.system.errors import UsageError

logger = logging.getLogger(__name__)

Label = int | str
_GIVEN = "the given inputs"


class Unlearned(NamedTuple):
    """The examples that a model can be judged on."""

    split: Split  # Labels past the model's classes are of classes that it lacks.
    names: tuple[str, ...]
    learned: int | None  # how many were left out; None if the model cannot tell


class Labelled(NamedTuple):
    data: Examples | str | os.PathLike[str]  # a source's name or path, or else inputs
    labels: Sequence[Label] | None = None  # the class of each such input
    weights: ArrayLike | None = None  # and its `sample_weight`

    @classmethod
    def of(
        cls,
        data: Examples | str | os.PathLike[str],
        labels: Iterable[Label] | None,
        weights: ArrayLike | None = None,
    ) -> "Labelled":
        return cls(data, None if labels is None else listed_labels(labels), weights)

    def __str__(self) -> str:
        return os.fspath(self.data) if isinstance(self.data, str | os.PathLike) else _GIVEN

    @property
    def _is_source(self) -> bool:
        return isinstance(self.data, str | os.PathLike)

    def domain(self, model: Loaded, settings: DataSettings) -> Domain:
        """Reads the data, with the model's spelling of the classes that it knows."""
        domain = self._read(model, settings)
        names = matched(domain.class_names, model.file.class_names, settings.labels, self)
        return replace(domain, class_names=names)

    def whole(self, model: Loaded) -> Domain:
        """Returns every image. The test set is empty, unless the source has one of its own."""
        every: Any = dict(test_share=0.0, train_per_class=0, test_per_class=0, validation=False)
        # A test image that repeats a training image is as good as any, unless it was learned.
        return self.domain(model, replace(model.settings.data, group_equal=False, **every))

    def to_score(self, model: Loaded) -> Unlearned:
        """Returns the test set, or with none every image, without those that are learned."""
        domain, file = self.whole(model), model.file
        domain = after_known(domain, known := file.class_names)
        name = "test" if len(domain.test.labels) else "train"
        split = self.with_paths(getattr(domain, name), name)
        if split.labels.min() >= len(known):
            lacking = list(domain.class_names[len(known) :][:10])
            raise UsageError(
                f"{self} has only classes that the model lacks: {lacking}. Check their spelling, "
                "or teach them by `update`."
            )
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
        """Returns the split with a name for each row. One that is no file gets its index."""
        if split.paths is not None:
            return split
        return replace(split, paths=np.array([f"{name}:{row}" for row in range(len(split.labels))]))

    def _read(self, model: Loaded, settings: DataSettings) -> Domain:
        if self._is_source != (self.labels is None):
            raise UsageError("give either a source alone, or inputs together with their labels")
        if self.labels is None:
            if self.weights is not None:
                raise UsageError("sample_weight needs inputs and their labels, and not a source")
            return read_more(str(self), settings, model.file.input_shape, model.form.tokenizer)
        examples = cast(Examples, self.data)
        return labelled_inputs(model.form, examples, self.labels, settings, self.weights)


def listed_labels(labels: Iterable[Label]) -> list[Label]:
    if isinstance(labels, str) or not np.iterable(labels):
        raise UsageError(f"expected a label for each input, but got {labels!r}. Put one in a list.")
    # A JAX array would otherwise be read one element at a time.
    return np.asarray(labels).tolist() if hasattr(labels, "shape") else list(labels)


def are_integers(labels: Sequence[Label]) -> bool:
    return np.array(labels).dtype.kind not in "SU"


def spellings(labels: Sequence[Label], settings: DataSettings) -> dict[str, str]:
    """Returns how a program spells each class whose name has been tidied."""
    given = np.array(sorted(label for label in set(_flat(labels)) if isinstance(label, str)))
    names = map(composed, cleaned([given], settings.labels, _GIVEN)[0].tolist())
    return {name: own for name, own in zip(names, given.tolist(), strict=True) if name != own}


def _flat(labels: Sequence[Label]) -> Sequence[Label]:
    """Returns the labels, unless they are one-hot rows or a column."""
    return () if labels and np.ndim(labels[0]) else labels


def labelled_inputs(
    form: InputForm,
    examples: Examples,
    labels: Sequence[Label],
    settings: DataSettings,
    weights: ArrayLike | None = None,
) -> Domain:
    """Returns a program's inputs and labels as a source with no test set would give them."""
    texts = np.array(several(examples), object) if form.tokenizer else None
    inputs = form.all(examples if texts is None else texts)
    try:
        values = clean_labels("labels", np.array(labels), len(inputs))
    except ValueError as error:
        raise UsageError(str(error)) from error
    split = Split(inputs, values, texts=texts)
    if weights is not None:
        split = replace(split, weights=(checked := checked_weights(weights, len(inputs))))
        split = split if checked.all() else split.take(np.flatnonzero(checked))
    domain = labelled_domain(split, None, settings, _GIVEN)
    domain = replace(
        domain, class_names=tuple(map(composed, domain.class_names)), margin=settings.margin
    )
    return held(selected(domain, settings), form.shape, settings)


def checked_weights(given: ArrayLike, count: int) -> np.ndarray:
    """Returns a `sample_weight` as so many float32 values."""
    try:
        weights = np.array(given, np.float32)
    except (TypeError, ValueError) as error:
        raise UsageError(f"sample_weight must hold numbers: {error}") from error
    if weights.shape not in ((), (count,)):
        raise UsageError(
            f"sample_weight must be ({count},), one for each input, not {weights.shape}"
        )
    if not ((weights >= 0) & (weights <= limits.WEIGHT)).all():
        raise UsageError(f"each sample_weight must be between 0 and {limits.WEIGHT:,}")
    if not weights.any():
        raise UsageError("every sample_weight is zero, so there is nothing to learn")
    return np.full(count, weights)


def require_weights_read(learner: Learner, examples: Split) -> None:
    if examples.weights is not None and not learner.keeps_sums:
        raise UsageError(
            f"{learner.recipe.name} with these settings cannot weigh examples. sample_weight is "
            "for a head that keeps sums on a frozen backbone, such as RandomRidge or Lda."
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
