"""scikit-learn's interface to `fit` and `Model.update`."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import scipy
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import (
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from spma_jax.data.arrays import row_digests
from spma_jax.method import Method
from spma_jax.method.base import stated_settings
from spma_jax.methods import RandomRidge
from spma_jax.model.fitting import fit
from spma_jax.model.inputs import Examples
from spma_jax.model.labelled import checked_weights
from spma_jax.model.model import Answer, Model
from spma_jax.networks.own import GivenBackbone

# In scikit-learn, equal rows are different examples, and scaling is an earlier step's job.
_ANY_INPUTS = {"data.group_equal": False}
_ROWS = {"data.standardize": "never"}


class ContinualClassifier(ClassifierMixin, BaseEstimator):
    """A classifier whose `partial_fit` takes classes that it has never seen.

    Args:
      method: one of `spma_jax.methods`. By default it is `RandomRidge()`.
      backbone: as for `spma_jax.fit`, such as the name of a text encoder. Without one, X is a
        table of numbers, or a list of texts for MiniLM.
      config: further config fields, as for `spma_jax.fit`.
      random_state: the seed, as an integer. The default head does not depend on it.

    Attributes:
      classes_: the sorted labels, in the order of the columns of `predict_proba`.
      model_: the `Model`, whose classes are numbered in the order in which they came.

    Examples:
      >>> classifier = ContinualClassifier().fit([[0.0, 1], [0, 2], [3, 0]], ["a", "a", "b"])
      >>> classifier.partial_fit([[-4.0, 0]], ["c"]).predict([[-3.0, 0]]).tolist()
      ['c']
    """

    def __init__(
        self,
        method: Method | None = None,
        *,
        backbone: GivenBackbone | None = None,
        config: Mapping[str, object] | None = None,
        random_state: int | None = 0,
    ) -> None:
        self.method = method
        self.backbone = backbone
        self.config = config
        self.random_state = random_state

    def fit(self, X: Examples, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Learns these examples alone, and forgets any earlier ones."""
        for name in ("model_", "classes_", "n_features_in_", "feature_names_in_"):
            self.__dict__.pop(name, None)
        return self.partial_fit(X, y, sample_weight=sample_weight)

    def partial_fit(
        self,
        X: Examples,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Learns these examples too. `classes` is optional, and gives further ones a column."""
        is_first = not self.__sklearn_is_fitted__()
        if is_table := self._is_table(X):
            X, y = validate_data(self, X, y, reset=is_first, dtype=np.float32)
        check_consistent_length(X, labels := column_or_1d(y, warn=True))
        check_classification_targets(labels)
        method, numbers = self.method or RandomRidge(), {} if is_first else dict(self._numbers)
        if is_table and getattr(method, "keeps_sums", False):
            X, labels, sample_weight = _distinct(np.asarray(X), labels, sample_weight)
        declared = [] if classes is None else [np.asarray(classes)]
        every = unique_labels(labels, *declared, *([] if is_first else [self.classes_]))
        numbered = [numbers.setdefault(label, len(numbers)) for label in labels.tolist()]
        if is_first:
            config = _ANY_INPUTS | (_ROWS if is_table else {}) | dict(self.config or {})
            seed = self.random_state or 0
            given: dict[str, Any] = dict(backbone=self.backbone, seed=seed, config=config)
            self.model_: Model = fit(method, X, numbered, sample_weight=sample_weight, **given)
        else:
            self.model_ = self.model_.update(
                X, numbered, sample_weight=sample_weight, config=_ANY_INPUTS
            )
        self.classes_: np.ndarray = every
        self._numbers: dict[Any, int] = numbers
        return self

    def predict(self, X: Examples) -> np.ndarray:
        """Returns each example's best class."""
        best = self._by_class(self._answer(X).scores, -np.inf).argmax(1)
        return self.classes_[best]

    def predict_proba(self, X: Examples) -> np.ndarray:
        """Returns (n, classes) probabilities. They are calibrated if `model_` is."""
        answer = self._answer(X)
        if self.model_.inspect()["calibration_examples"]:
            return self._by_class(answer.probabilities, 0)
        return self._by_class(scipy.special.softmax(answer.scores, axis=1), 0)

    def decision_function(self, X: Examples) -> np.ndarray:
        """Returns (n, classes) scores, or with two classes the second's lead over the first."""
        scores = self._by_class(self._answer(X).scores, -np.inf)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def set_params(self, **params: Any) -> Self:
        """Sets parameters, and with names such as `method__penalty` the method's settings."""
        prefix = "method__"
        super().set_params(**{n: v for n, v in params.items() if not n.startswith(prefix)})
        if own := {n.removeprefix(prefix): v for n, v in params.items() if n.startswith(prefix)}:
            method = self.method or RandomRidge()
            self.method = type(method)(**stated_settings(method) | own)
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _is_table(self, X: Any) -> bool:
        if self.__sklearn_is_fitted__():
            return hasattr(self, "n_features_in_")
        is_list = isinstance(X, list | tuple) or getattr(X, "ndim", 0) == 1
        return self.backbone is None and not (is_list and isinstance(next(iter(X), 0), str))

    def _answer(self, X: Examples) -> Answer:
        check_is_fitted(self)
        if self._is_table(X):
            X = validate_data(self, X, reset=False, dtype=np.float32)
        return self.model_.classify(X)

    def _by_class(self, values: np.ndarray, absent: float) -> np.ndarray:
        """Returns the model's columns in the order of `classes_`."""
        labels = list(self._numbers)
        learned = [labels[int(name)] for name in self.model_.class_names]
        columns = np.full((len(values), len(self.classes_)), absent, np.float32)
        columns[:, np.searchsorted(self.classes_, learned)] = values
        return columns


def _distinct(
    rows: np.ndarray, labels: np.ndarray, weights: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each labelled row once, in a fixed order, with the total weight of its copies.

    So weights and repeats give the same model to the last bit, as scikit-learn asks.
    """
    checked = checked_weights(1 if weights is None else weights, len(rows))
    groups = np.unique(row_digests(rows), return_inverse=True)[1]
    pairs = np.unique(labels, return_inverse=True)[1] * len(rows) + groups
    _, firsts, places = np.unique(pairs, return_index=True, return_inverse=True)
    totals = np.bincount(places, checked)
    return rows[firsts[totals > 0]], labels[firsts[totals > 0]], totals[totals > 0]
