"""A model file, ready to predict."""

import functools
import os
import warnings
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from PIL import Image

from spma_jax.config.incremental import IncrementalSettings
from spma_jax.config.settings import is_own, split_variant
from spma_jax.config.shift import ShiftSettings
from spma_jax.data import photos
from spma_jax.data.conventions import clean_inputs
from spma_jax.data.dataset import Dataset, View
from spma_jax.data.image_ops import centre_crop
from spma_jax.deploy.model_file import ModelFile, read_model_file
from spma_jax.errors import UsageError
from spma_jax.methods.buffer import Buffer
from spma_jax.methods.new_classes import embed
from spma_jax.methods.own import OwnMethod
from spma_jax.methods.strategies import build_strategy
from spma_jax.methods.strategy import Strategy
from spma_jax.methods.teacher import Teacher
from spma_jax.models.factory import factory_digest
from spma_jax.protocols.shift_lineage import build_teacher
from spma_jax.training.checkpoints import array_name
from spma_jax.training.inference import RowFunction, fresh_variables, map_rows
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
        self.class_names: tuple[str, ...] = loaded.file.class_names

    def preprocess(self, image: Any) -> np.ndarray:
        """One input of a batch, from a path, a Pillow image or an array of any size."""
        stored, view = self._loaded.stored_input(image), self._loaded.view
        return centre_crop(stored, view.size) if view and view.size else stored

    def features(self, images: ArrayLike) -> jax.Array:
        """The (n, d) features that `predict` scores, of a preprocessed uint8 NHWC batch."""
        return self._apply(_features, images)

    def predict(self, images: ArrayLike) -> jax.Array:
        """Their (n, classes) scores, in the order of `class_names`. Higher is better."""
        return self._apply(_scores, images)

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
        return _apply(function, loaded.owner, loaded.predictor, batch)


class Loaded:
    """The internal side of a model: its learner, and the method or strategy that reads it."""

    def __init__(self, file: ModelFile, factory: str | None, method: str | None) -> None:
        self.file, self.own = file, _own_method(file, method)
        self.settings = settings = _with_factory(file, factory)
        view = View.for_training(settings.data, file.input_shape)
        self.view = view and view.unaugmented()
        self.owner: Teacher | Strategy
        classes, shape = len(file.class_names), file.input_shape
        if isinstance(settings, ShiftSettings):
            self.owner = build_teacher(settings, shape, classes)
        else:
            assert isinstance(settings, IncrementalSettings)
            own = self.require_own(file.method).get(file.method)
            self.owner = build_strategy(file.method, settings, shape, classes, own)
        blank = jax.eval_shape(self._blank_network)
        if isinstance(self.owner, Strategy):
            blank = Learner({"network": blank.params}, blank.batch_stats, self.owner.blank_memory())
        self.learner = jax.tree.map_with_path(self._stored_array, blank)
        self.predictor = jax.device_put(self.learner)
        if file.anchor_count:
            buffer = Buffer(*(file.arrays[f"memory.{name}"] for name in Buffer._fields))
            self.learner = self.learner.replace(memory=buffer)

    def require_own(self, name: str) -> dict[str, OwnMethod]:
        """The method `name` under that name if it is a user's own, and otherwise nothing."""
        if not is_own(name):
            return {}
        if self.own is None or self.own.name != split_variant(name)[0]:
            raise UsageError(
                f"the model needs the method {split_variant(name)[0]}. If you trust that code, "
                "name it yourself, by --method=FILE.py:NAME or load_model(path, method=...)."
            )
        return {name: self.own}

    def stored_input(self, image: Any) -> np.ndarray:
        """As a run would have held it."""
        shape = self.file.input_shape
        if isinstance(image, str | os.PathLike | Image.Image):
            if self.view is None:
                raise UsageError(f"the model takes rows of {shape[0]} features, and not {image}")
            read: Any = photos.to_pixels if isinstance(image, Image.Image) else photos.read_photo
            return read(image, shape)
        (inputs,) = clean_inputs({"the input": np.asarray(image)[None]})[0]
        if inputs.shape != shape and {inputs.ndim, len(shape)} != {3}:
            raise UsageError(f"the model takes inputs of {shape}, and not {inputs.shape}")
        return photos.resized(inputs, shape)

    def scores(self, inputs: Any, count: int | None = None) -> np.ndarray:
        """Of the first `count` stored inputs, by the very pass that scores a run."""
        data = Dataset(inputs, np.zeros(len(inputs), np.int32), np.uint32(0), self.view)
        rows = np.arange(len(inputs) if count is None else count)
        return map_rows(_scores, self.owner, self.predictor, data, rows)

    def _blank_network(self) -> Learner:
        owner, dtype = self.owner, "uint8" if self.view else "float32"
        blank = Dataset(jnp.zeros((1, *self.file.input_shape), dtype), None, 0, self.view)
        network = owner.model if isinstance(owner, Teacher) else owner.first.network
        variables = fresh_variables(network, blank, 0)
        return Learner(variables["params"], variables.get("batch_stats", {}))

    def _stored_array(self, path: Any, expected: jax.ShapeDtypeStruct) -> np.ndarray:
        array = self.file.arrays.get(name := array_name(path))
        if array is None or array.shape != expected.shape:
            raise UsageError(f"the model has no {name} of {expected.shape}, as its network needs")
        return array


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


def _scores(owner: Teacher | Strategy, learner: Learner, inputs: jax.Array) -> jax.Array:
    if isinstance(owner, Teacher):
        return owner.predict(learner, inputs).logits
    return owner.scores(learner, inputs)


def _features(owner: Teacher | Strategy, learner: Learner, inputs: jax.Array) -> jax.Array:
    if isinstance(owner, Teacher):
        return owner.predict(learner, inputs).features
    return embed(owner.network, learner, inputs)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply(function: RowFunction, owner: Hashable, learner: Learner, batch: Dataset) -> jax.Array:
    return function(owner, learner, batch.load(jnp.arange(len(batch.inputs))))
