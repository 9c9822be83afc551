"""The public side of a model: classify with it, teach it more, and save it."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import cloudpickle
import jax
import numpy as np
import optax
from jax.typing import ArrayLike

from spma_jax.model import convert, edit, evaluate, forgetting, merging, update
from spma_jax.model.inputs import Example, Examples
from spma_jax.model.labelled import Label, Labelled
from spma_jax.model.learning import scoring
from spma_jax.model.learning.calibration import KEPT_SHARE, required
from spma_jax.model.loaded import History, Loaded
from spma_jax.model.recipes.own_method import GivenMethod
from spma_jax.model.teaching import caught_up
from spma_jax.model.update_settings import as_changes, as_optimizer, with_python_advice
from spma_jax.networks.own import GivenBackbone
from spma_jax.storage.model_file import ModelFile, read_model_file
from spma_jax.storage.records import Json
from spma_jax.system.errors import UsageError, brief
from spma_jax.system.outputs import require_writable, write_output

Location = str | os.PathLike[str]


def load_model(
    path: Location,
    *,
    backbone: GivenBackbone | None = None,
    factory: str | None = None,
    method: GivenMethod | None = None,
) -> "Model":
    """Opens a file that `Model.save` or a command wrote. No code is run because a file names it.

    Args:
      path: the model file. PATH.private is read too, if it is there.
      backbone: for a model with a module of your own, that module. Its weights do not matter.
      factory: in place of that, the "FILE.py:FUNCTION" that makes it.
      method: for a model that a method of your own has trained, that method or its "FILE.py:NAME".

    Raises:
      ValueError: if the file is damaged, is not a model, or needs a newer spma_jax.
    """
    return Model(
        Loaded.open(read_model_file(path), factory if backbone is None else backbone, method)
    )


class Answer:
    """What `Model.classify` makes of n examples.

    Attributes:
      labels: (n,) best classes, as integers or text, whichever the model was given.
      scores: (n, classes), in the order of the model's `class_names`. Higher is better.
      familiarity: (n,) values that are low for an example of no known class.
    """

    def __init__(self, model: Loaded, examples: Examples, keep: float) -> None:
        if not 0 < keep <= 1:
            raise UsageError(f"keep must be above 0 and at most 1, got {keep!r}")
        self.scores, by_class = model.assess(model.form.all(examples), cached=False)
        self.labels: np.ndarray = model.classes[self.scores.argmax(1)]
        self.familiarity: np.ndarray = by_class.max(1)
        self._calibration, self._keep = model.calibration, keep

    @functools.cached_property
    def probabilities(self) -> np.ndarray:
        """(n, classes) calibrated probabilities, if the class is a known one.

        Like `is_known`, it raises ValueError if the model needs `Model.calibrate` first.
        """
        return required(self._calibration).probabilities(self.scores)

    @functools.cached_property
    def is_known(self) -> np.ndarray:
        """(n,) mask: False for an example of no known class, and for 1 - `keep` of the others."""
        return required(self._calibration).threshold(self._keep) <= self.familiarity


class Model:
    """A trained classifier. No method changes it, and each raises ValueError for a wrong input.

    `images` are an array of rows or images, or a list of texts, paths, Pillow images or arrays.
    `data` is either such inputs, with their classes as `labels`, or a source such as a folder or a
    table. Only `features` and `predict` take a batch from `preprocess`, and work under `jax.jit`.

    Attributes:
      class_names: as text, in the order of the scores.
      history: for each phase that `fit` and `update` have trained, such as "task 2", each term's
        value in each step. It is not saved.
      uncorrected: of a model that `correct` returned, the indices of the examples that it still
        gets wrong.
    """

    def __init__(self, loaded: Loaded, uncorrected: Iterable[int] = ()) -> None:
        self._latest = loaded
        self.class_names: tuple[str, ...] = loaded.file.class_names
        self.history: History = loaded.history
        self.uncorrected: tuple[int, ...] = tuple(map(int, uncorrected))

    @property
    def _loaded(self) -> Loaded:
        """The model with its head solved, which an update puts off until it is asked for."""
        self._latest = loaded = caught_up(self._latest)
        return loaded

    def __repr__(self) -> str:
        return f"<Model of {len(self.class_names)} classes, by {self._latest.file.method}>"

    def __deepcopy__(self, _: object) -> "Model":
        return Model(self._latest, self.uncorrected)  # Nothing changes that.

    def __reduce__(self) -> tuple[Callable[..., "Model"], tuple[object, ...]]:
        # Plain pickle cannot take the closures in an optimizer or a module.
        return _unpickled, (self._loaded.file, cloudpickle.dumps(self._loaded.own), self.history)

    def classify(self, images: Examples, *, keep: float = KEPT_SHARE) -> Answer:
        """Returns each example's label, probabilities and familiarity, from one forward pass.

        `keep` is the share of known classes' examples that `is_known` lets through.
        """
        return Answer(self._loaded, images, keep)

    @with_python_advice()
    def update(
        self,
        data: Examples | Location,
        labels: Iterable[Label] | None = None,
        *,
        sample_weight: np.typing.ArrayLike | None = None,
        optimizer: optax.GradientTransformation | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        seed: int | None = None,
        config: Mapping[str, object] | None = None,
        output: Location | None = None,
    ) -> "Model":
        """Returns the model after it has learned new classes, or known ones in new conditions.

        Args:
          data: inputs, or a source.
          labels: the inputs' classes.
          sample_weight: as for `fit`.
          optimizer: as for `fit`. Like the next three, it is by default the model's own, and any
            other stays the new model's. A model from a file has lost its optimizer.
          epochs: of this task.
          batch_size: over all devices together.
          seed: draws the fresh weights, the batches and the noise.
          config: further fields or settings of the method, as in `{"learning_rate": 0.003}`.
          output: a new file to save the model to as well. Only with it can an update resume.

        Raises:
          FloatingPointError: if training diverges.
        """
        loaded, optimizer = self._latest, as_optimizer(optimizer)
        if optimizer is not None:
            loaded = self._loaded
            loaded = Loaded(loaded.file, loaded.own._replace(optimizer=optimizer), loaded.history)
        given = {
            "epochs": epochs,
            "batch_size": batch_size,
            "seeds": None if seed is None else (seed,),
        }
        schedule = {path: value for path, value in given.items() if value is not None}
        path = None if output is None else _path(output)
        return Model(
            update.update(
                loaded,
                Labelled.of(data, labels, sample_weight),
                path,
                as_changes(config),
                (),
                schedule,
            )[0]
        )

    def merge(self, other: "Model") -> "Model":
        """Returns the model of both closed-form heads' examples, with classes matched by name.

        It refuses another backbone, view, method or random layer, or an example that both know.
        """
        if not isinstance(other, Model):
            raise UsageError(f"expected a Model, as from load_model, but got {brief(other)}")
        return Model(merging.merge(self._loaded, other._loaded))

    def forget(self, data: Examples | Location, labels: Iterable[Label] | None = None) -> "Model":
        """Returns the closed-form head as if it had never learned these examples.

        It refuses one that it has not learned under that label. A class goes with its last example.
        """
        return Model(forgetting.forget(self._loaded, Labelled.of(data, labels)))

    @with_python_advice()
    def correct(self, data: Examples | Location, labels: Iterable[Label] | None = None) -> "Model":
        """Returns the closed-form head with these examples weighed so that they come out right.

        One that it has learned under another label is moved. `uncorrected` lists any that fail.
        """
        return Model(*forgetting.correct(self._loaded, Labelled.of(data, labels)))

    def preprocess(self, image: Example) -> np.ndarray:
        """Converts a text, path, Pillow image or array of any size to one input of a batch."""
        return self._loaded.form.preprocess(image)

    def features(self, images: ArrayLike) -> jax.Array:
        """Returns the (n, d) features that `predict` scores, for a batch from `preprocess`."""
        return self._loaded.on_batch(scoring.features, images)

    def predict(self, images: ArrayLike) -> jax.Array:
        """Returns (n, classes) scores in the order of `class_names`. Higher is better."""
        return self._loaded.on_batch(scoring.scores, images)

    def probabilities(self, images: Examples) -> np.ndarray:
        """Returns `classify(images).probabilities`."""
        return self.classify(images).probabilities

    def is_known(self, images: Examples) -> np.ndarray:
        """Returns `classify(images).is_known`."""
        return self.classify(images).is_known

    def evaluate(
        self,
        data: Examples | Location,
        labels: Iterable[Label] | None = None,
        *,
        report: Location | None = None,
    ) -> Json:
        """Returns what `spma-jax evaluate` does, and writes its page to any `report`."""
        seen = None if report is None else require_writable(_path(report), "evaluate")
        found = evaluate.Evaluation.of(self._loaded, Labelled.of(data, labels))
        if report is not None:
            write_output(_path(report), found.page(), "evaluate", seen)
        return found.figures

    def embed(
        self, data: Examples | Location, labels: Iterable[Label] | None = None
    ) -> dict[str, np.ndarray]:
        """Returns each image's `features`, `labels`, `paths` and `splits`."""
        return evaluate.embed(self._loaded, Labelled.of(data, labels))

    def inspect(self) -> Json:
        """Returns what `spma-jax inspect --json` prints."""
        return self._loaded.file.summary()

    def edit(
        self,
        *,
        remove: Iterable[Label] = (),
        rename: Mapping[Label, Label] | None = None,
        merge: Mapping[Label, Label] | None = None,
    ) -> "Model":
        """Returns the model without the classes in `remove`, and with new names for old ones.

        For a closed-form head, `merge` first makes each class among its keys a part of another.
        """
        remove = [remove] if isinstance(remove, str | int) else remove
        return Model(
            self._loaded.with_file(
                edit.edit(self._loaded, remove, (rename or {}).items(), None, (merge or {}).items())
            )
        )

    def calibrate(
        self, data: Examples | Location, labels: Iterable[Label] | None = None
    ) -> "Model":
        """Returns the model calibrated anew, on images that it has not learned from."""
        file = edit.edit(self._loaded, calibrate=Labelled.of(data, labels))
        return Model(self._loaded.with_file(file))

    def convert(self, to: str, output: Location) -> None:
        """Writes an "onnx" or "stablehlo" file, which does for a batch what `classify` does."""
        convert.convert(self._loaded, to, _path(output))

    def save(self, output: Location) -> None:
        """Writes the model to a new file, and what it holds of its examples to OUTPUT.private."""
        self._loaded.write(_path(output))


def _unpickled(file: ModelFile, own: bytes, history: History) -> Model:
    return Model(Loaded(file, cloudpickle.loads(own), history))


def _path(location: Location) -> Path:
    return Path(os.path.expanduser(location))
