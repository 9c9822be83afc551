"""Loads a model file, and predicts with it."""

import functools
import os
import warnings
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from PIL import Image

from spma_jax.config.settings import is_own, split_variant
from spma_jax.data import photos
from spma_jax.data.arrays import Domain
from spma_jax.data.conventions import clean_inputs
from spma_jax.data.dataset import Dataset, View
from spma_jax.data.image_ops import centre_crop
from spma_jax.deploy.model_file import ModelFile, read_model_file
from spma_jax.errors import UsageError
from spma_jax.models.factory import factory_digest
from spma_jax.models.frozen import frozen_in
from spma_jax.own_method import OwnMethod
from spma_jax.plan import MethodPlan, plan_method
from spma_jax.protocols import PROTOCOLS
from spma_jax.training.checkpoints import array_name
from spma_jax.training.extraction import Extractor, frozen_features, frozen_network
from spma_jax.training.inference import RowFunction, TrainedModel, fresh_variables, map_rows
from spma_jax.training.procedure import Learner


def load_model(
    path: str | os.PathLike[str], *, factory: str | None = None, method: str | None = None
) -> "Model":
    """Opens a file that `spma-jax export` or `spma-jax update` wrote.

    Args:
      path: the model file.
      factory: for a model with a backbone of your own, its "FILE.py:FUNCTION". No code is run
        because a model names it.
      method: likewise, for an incremental model that a method of your own has trained.

    Raises:
      ValueError: if the file is damaged, is not a model, or needs a newer spma_jax.
    """
    return Model(Loaded(read_model_file(path), factory, method))


class Model:
    """A trained classifier. Its `features` and `predict` work under `jax.jit`."""

    def __init__(self, loaded: "Loaded") -> None:
        self._loaded = loaded
        self.class_names: tuple[str, ...] = loaded.file.class_names  # in the order of the scores

    def preprocess(self, image: Any) -> np.ndarray:
        """Converts a path, a Pillow image or an array of any size to one input of a batch."""
        stored, view = self._loaded.stored_input(image), self._loaded.view
        return centre_crop(stored, view.size) if view and view.size else stored

    def features(self, images: ArrayLike) -> jax.Array:
        """Returns the (n, d) features that `predict` scores, for a batch from `preprocess`."""
        return self._apply(type(self._loaded.predictor).features, images)

    def predict(self, images: ArrayLike) -> jax.Array:
        """Returns (n, classes) scores in the order of `class_names`. Higher is better."""
        return self._apply(type(self._loaded.predictor).scores, images)

    def _apply(self, function: RowFunction, images: ArrayLike) -> jax.Array:
        loaded, images = self._loaded, jnp.asarray(images)
        view, shape = loaded.view, loaded.file.input_shape
        if view and view.size:
            shape = (view.size, view.size, shape[-1])
        if images.shape[1:] != shape or (view and images.dtype != jnp.uint8):
            raise UsageError(
                f"expected a batch of {'uint8 ' * bool(view)}{shape}, as `preprocess` gives, "
                f"but got {images.dtype} {images.shape}"
            )
        batch = Dataset(images, None, np.uint32(0), view, is_window=True)
        if frozen := loaded.extractor:
            rows = _apply(frozen_features, frozen.network, frozen.learner, batch)
            batch = batch.replace(inputs=rows, view=None)
        return _apply(function, loaded.predictor, loaded.on_device, batch)


class Loaded:
    """The internal side of a model: its arrays, and the predictor that reads them."""

    def __init__(self, file: ModelFile, factory: str | None, method: str | None) -> None:
        self.file, self.own = file, _own_method(file, method)
        self.settings = settings = _with_factory(file, factory)
        view = View.for_training(settings.data, shape := file.input_shape)
        self.view = view and view.unaugmented()
        self.extractor, row_view = None, self.view
        if settings.stores_features:  # The predictor then takes the extractor's rows.
            blank = jax.eval_shape(
                fresh_variables, frozen_network(settings, shape), _row(shape, view), 0
            )
            stored = jax.tree.map_with_path(self._stored_array, Learner({}, blank["batch_stats"]))
            self.extractor = Extractor(settings, shape, frozen_in(stored))
            shape, row_view = self.extractor.row_shape, None
        self._row_view = row_view
        plan, classes = functools.partial(self.plan, settings, file.method), len(file.class_names)
        self.predictor = PROTOCOLS[settings.protocol].predictor(settings, plan, shape, classes)

        def read(examples: int) -> Learner:
            blank = self.predictor.blank_model(_row(shape, row_view), examples)
            return jax.tree.map_with_path(self._stored_array, blank)

        self.on_device, count = jax.device_put(read(0)), file.stored_examples
        self.trained = TrainedModel(self.predictor, read(count), file.class_names, shape, count)

    def plan(self, settings: Any, name: str, asked: Iterable[str] = ()) -> MethodPlan:
        """Returns method `name`'s plan. A user's own method must have been named at loading."""
        if not is_own(name):
            return plan_method(settings, name, asked=asked)
        if self.own is None or self.own.name != split_variant(name)[0]:
            raise UsageError(
                f"the model needs the method {split_variant(name)[0]}. If you trust that code, "
                "name it yourself, by --method=FILE.py:NAME or load_model(path, method=...)."
            )
        return plan_method(settings, name, self.own)

    def stored_input(self, image: Any) -> np.ndarray:
        """Converts an image or a feature row to the shape and type of the stored training data."""
        shape, interpolation = self.file.input_shape, self.settings.data.interpolation
        if isinstance(image, str | os.PathLike | Image.Image):
            if self.view is None:
                raise UsageError(f"the model takes rows of {shape[0]} features, and not {image}")
            read: Any = photos.to_pixels if isinstance(image, Image.Image) else photos.read_photo
            return read(image, shape, interpolation)
        (inputs,) = clean_inputs({"the input": np.asarray(image)[None]})[0]
        if inputs.shape != shape and {inputs.ndim, len(shape)} != {3}:
            raise UsageError(f"the model takes inputs of {shape}, and not {inputs.shape}")
        return photos.resized(inputs, shape, interpolation)

    def scores(self, inputs: Any, count: int | None = None) -> np.ndarray:
        """Scores the first `count` stored inputs, exactly as a run scores its test set."""
        return self.row_scores(self.extractor.computed(inputs) if self.extractor else inputs, count)

    def as_rows(self, domain: Domain) -> Domain:
        """The data as the predictor takes it, which with an extractor is as features."""
        return self.extractor.domain(domain) if self.extractor else domain

    def row_scores(self, inputs: Any, count: int | None = None) -> np.ndarray:
        """`scores`, for the inputs of a domain from `as_rows`."""
        data = Dataset(inputs, np.zeros(len(inputs), np.int32), np.uint32(0), self._row_view)
        rows = np.arange(len(inputs) if count is None else count)
        return map_rows(type(self.predictor).scores, self.predictor, self.on_device, data, rows)

    def _stored_array(self, path: Any, expected: jax.ShapeDtypeStruct) -> np.ndarray:
        array = self.file.arrays.get(name := array_name(path))
        if array is None or array.shape != expected.shape:
            raise UsageError(f"the model has no {name} of {expected.shape}, as its network needs")
        return array


def _row(shape: tuple[int, ...], view: View | None) -> Dataset:
    return Dataset(np.zeros((1, *shape), "uint8" if view else "float32"), None, 0, view)


def _with_factory(file: ModelFile, factory: str | None) -> Any:
    settings = file.settings
    if settings.model.factory and not factory:
        raise UsageError(
            f"the model's backbone was made by {settings.model.factory!r}. If you trust that code, "
            "name it yourself, by --factory=FILE.py:FUNCTION or load_model(path, factory=...)."
        )
    if factory and not settings.model.factory:
        raise UsageError("the model has a built-in backbone, and takes no factory")
    if factory and factory_digest(factory) != file.factory_digest:
        warnings.warn(f"{factory} has changed since the model was trained", stacklevel=4)
    return replace(settings, model=replace(settings.model, factory=factory or ""))


def _own_method(file: ModelFile, entry: str | None) -> OwnMethod | None:
    if not entry:
        return None
    if not is_own(file.method):
        raise UsageError(f"--method is for a method of your own, but the model's is {file.method}")
    method = OwnMethod.load(entry)
    if method.digest != file.method_digest:
        warnings.warn(f"{entry} has changed since the model was trained", stacklevel=4)
    return method


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply(function: RowFunction, owner: Hashable, learner: Learner, batch: Dataset) -> jax.Array:
    return function(owner, learner, batch.load(jnp.arange(len(batch.inputs))))
