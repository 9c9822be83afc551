"""The public side of a model file: open one or export one, and then use it."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from spma_jax.experiment.export import export as from_workdir
from spma_jax.model import convert, edit, evaluate, update
from spma_jax.model.labelled import Labelled
from spma_jax.model.loaded import Loaded
from spma_jax.settings.fields import leaves
from spma_jax.storage.model_file import read_model_file
from spma_jax.system.outputs import require_writable, write_output

Location = str | os.PathLike[str]


def load_model(path: Location, *, factory: str | None = None, method: str | None = None) -> "Model":
    """Opens a file that `spma-jax export` or `spma-jax update` wrote.

    Args:
      path: the model file. PATH.private is read too, if it is there.
      factory: for a model with a backbone of your own, its "FILE.py:FUNCTION". No code is run
        because a model names it.
      method: likewise, for an incremental model that a method of your own has trained.

    Raises:
      ValueError: if the file is damaged, is not a model, or needs a newer spma_jax.
    """
    return Model(Loaded(read_model_file(path), factory, method))


def export(
    workdir: Location,
    output: Location | None = None,
    *,
    method: str | None = None,
    seed: int | None = None,
    task: int | None = None,
    anchors: bool = True,
    factory: str | None = None,
) -> "Model":
    """Returns the model of a finished run, as `spma-jax export` makes it.

    Args:
      workdir: the run's folder.
      output: a new file to save the model to as well.
      method: if the workdir has several. Name a method of your own with the path of its file.
      seed: if the workdir has several.
      task: gives the model after that task or shift, from 1. The run needs `keep_tasks`.
      anchors: False leaves out any training examples that the method replays.
      factory: as for `load_model`.

    Raises:
      ValueError: if the workdir has no such run, or `output` exists.
    """
    file = from_workdir(workdir, method, seed, task)
    own = method.partition("@")[0] if method and file.method_digest else None
    model = Model(Loaded(file if anchors else file.without_examples(), factory, own))
    if output is not None:
        model.save(output)
    return model


class Model:
    """A trained classifier. Its `features` and `predict` work under `jax.jit`.

    Those two take a batch from `preprocess`. Elsewhere, `images` are any paths, Pillow images or
    arrays, one for each input. `data` is either such inputs, with their class names as `labels`,
    or a source such as a folder of class folders.
    No method changes the model. Each raises ValueError for a mistake in what it is given.
    """

    def __init__(self, loaded: Loaded) -> None:
        self._loaded = loaded
        self.class_names: tuple[str, ...] = loaded.file.class_names  # in the order of the scores

    def preprocess(self, image: Any) -> np.ndarray:
        """Converts a path, a Pillow image or an array of any size to one input of a batch."""
        return self._loaded.cropped(self._loaded.stored_input(image))

    def features(self, images: ArrayLike) -> jax.Array:
        """Returns the (n, d) features that `predict` scores, for a batch from `preprocess`."""
        return self._loaded.on_batch(type(self._loaded.predictor).features, images)

    def predict(self, images: ArrayLike) -> jax.Array:
        """Returns (n, classes) scores in the order of `class_names`. Higher is better."""
        return self._loaded.on_batch(type(self._loaded.predictor).scores, images)

    def probabilities(self, images: Any) -> np.ndarray:
        """Returns the calibrated (n, classes) probabilities, if the class is a known one."""
        return self._loaded.calibration().probabilities(self._assessed(images)[0])

    def is_known(self, images: Any) -> np.ndarray:
        """Returns False for each image of no known class, and for about 5% of the others."""
        return self._loaded.calibration().threshold <= self._assessed(images)[1]

    def evaluate(
        self, data: Any, labels: Iterable[Any] | None = None, *, report: Location | None = None
    ) -> dict[str, Any]:
        """Returns what `spma-jax evaluate` does, and writes its page to any `report`."""
        seen = None if report is None else require_writable(_path(report), "evaluate")
        found = evaluate.Evaluation.of(self._loaded, Labelled(data, labels))
        if report is not None:
            write_output(_path(report), found.page(), "evaluate", seen)
        return found.figures

    def embed(self, data: Any, labels: Iterable[Any] | None = None) -> dict[str, np.ndarray]:
        """Returns each image's `features`, `labels`, `paths` and `splits`."""
        return evaluate.embed(self._loaded, Labelled(data, labels))

    def inspect(self) -> dict[str, Any]:
        """Returns what `spma-jax inspect --json` prints."""
        return self._loaded.file.summary()

    def update(
        self,
        data: Any,
        labels: Iterable[Any] | None = None,
        *,
        config: Mapping[str, Any] | None = None,
        output: Location | None = None,
    ) -> "Model":
        """Returns the model after it has learned new classes or a new domain.

        Args:
          data: a source, or inputs.
          labels: the inputs' class names.
          config: fields to override, as in `{"epochs": 3}`.
          output: a new file to save the model to as well. Only with it can an update resume.

        Raises:
          FloatingPointError: if training diverges.
          KeyboardInterrupt: on Ctrl-C or SIGTERM.
        """
        changes = [
            (path, ",".join(map(str, value)) if isinstance(value, tuple | list) else str(value))
            for path, value in leaves(config or {}).items()
        ]
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model") if output is None else _path(output)
            return Model(update.update(self._loaded, Labelled(data, labels), path, changes)[0])

    def edit(
        self, *, remove: Iterable[str] = (), rename: Mapping[str, str] | None = None
    ) -> "Model":
        """Returns the model without the classes in `remove`, and with new names for old ones."""
        remove = [remove] if isinstance(remove, str) else remove
        return Model(
            self._loaded.with_file(edit.edit(self._loaded, remove, (rename or {}).items()))
        )

    def calibrate(self, data: Any, labels: Iterable[Any] | None = None) -> "Model":
        """Returns the model calibrated anew, on images that it has not learned from."""
        file = edit.edit(self._loaded, calibrate=Labelled(data, labels))
        return Model(self._loaded.with_file(file))

    def convert(self, to: str, output: Location) -> None:
        """Writes an "onnx" or "stablehlo" file, which does what `predict` does."""
        convert.convert(self._loaded, to, _path(output))

    def save(self, output: Location) -> None:
        """Writes the model to a new file, and what it holds of its examples to OUTPUT.private."""
        self._loaded.file.write(_path(output))

    def _assessed(self, images: Any) -> tuple[np.ndarray, np.ndarray]:
        loaded = self._loaded
        return loaded.assess(loaded.rows(loaded.stored_inputs(images), cached=False))


def _path(location: Location) -> Path:
    return Path(os.path.expanduser(location))
