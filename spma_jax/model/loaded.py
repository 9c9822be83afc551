"""Builds a model file's network, and runs it."""

import functools
import logging
import os
import warnings
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from PIL import Image

from spma_jax.data.arrays import Domain, Split
from spma_jax.data.augment.image_ops import centre_crop
from spma_jax.data.conventions import clean_inputs
from spma_jax.data.dataset import Dataset, View
from spma_jax.data.readers.photos import Framing
from spma_jax.experiment.plan import MethodPlan, plan_method
from spma_jax.model.calibration import FEW_EXAMPLES, Calibration, assessed
from spma_jax.networks.backbones import viewed_shape
from spma_jax.networks.factory import factory_digest, probe, require_same_probe
from spma_jax.networks.frozen import frozen_in
from spma_jax.own_method import OwnMethod
from spma_jax.protocols import PROTOCOLS
from spma_jax.settings.run import is_own, split_variant
from spma_jax.storage.checkpoints import array_name
from spma_jax.storage.model_file import ModelFile
from spma_jax.system.errors import UsageError
from spma_jax.training.extraction import Extractor, frozen_features, frozen_network
from spma_jax.training.inference import (
    Predictor,
    RowFunction,
    TrainedModel,
    blocks_to_score,
    map_rows,
    variable_shapes,
)
from spma_jax.training.procedure import Learner
from spma_jax.training.programs import jitted

logger = logging.getLogger(__name__)


class _Cropped(np.ndarray):
    """Pixels from `Model.preprocess`, which no shape tells from a photo of the network's size."""

    __array_priority__ = 1.0  # So that `np.stack` keeps the type.


class Loaded:
    """The internal side of a model: its arrays, and the predictor that reads them."""

    def __init__(self, file: ModelFile, factory: str | None, method: str | None) -> None:
        self.file, self.own, self._factory = file, _own_method(file, method), factory
        self.settings = settings = _with_factory(file, factory)
        view = View.for_training(settings.data, shape := file.input_shape)
        self.view = view and view.unaugmented()
        self.extractor, row_view = None, self.view
        if settings.stores_features:  # The predictor then takes the extractor's rows.
            blank = variable_shapes(frozen_network(settings, shape), _row(shape, view))
            stored = jax.tree.map_with_path(self._stored_array, Learner({}, blank["batch_stats"]))
            self.extractor = Extractor(settings, shape, frozen_in(stored))
            shape, row_view = self.extractor.row_shape, None
        self._row_view = row_view
        plan, classes = functools.partial(self.plan, settings, file.method), len(file.class_names)
        self.predictor = PROTOCOLS[settings.protocol].predictor(settings, plan, shape, classes)
        if self.predictor.memory_size() > sum(array.size for array in file.arrays.values()):
            raise UsageError("the model is damaged: its settings need more values than it holds")

        def read(examples: int) -> Learner:
            blank = self.predictor.blank_model(_row(shape, row_view), examples)
            return jax.tree.map_with_path(self._stored_array, blank)

        self.on_device, count = jax.device_put(read(0)), file.stored_examples
        self.trained = TrainedModel(self.predictor, read(count), file.class_names, shape, count)

    def with_file(self, file: ModelFile) -> "Loaded":
        """Another model, with the user's code that this one was given."""
        return Loaded(
            file, self._factory, self.own.entry if self.own and file.method_digest else None
        )

    def shapes_for(self, classes: int) -> dict[str, tuple[int, ...]]:
        """The shape of each array but the stored examples, if the model had so many classes."""
        settings, shape = self.settings, self.trained.input_shape
        plan = functools.partial(self.plan, settings, self.file.method)
        predictor = PROTOCOLS[settings.protocol].predictor(settings, plan, shape, classes)
        blank = jax.tree.leaves_with_path(predictor.blank_model(_row(shape, self._row_view), 0))
        return {array_name(path): array.shape for path, array in blank}

    def calibration(self) -> Calibration:
        if not (found := self.file.calibration):
            raise UsageError(
                "the model is not calibrated, or its network has trained on since. "
                "Give it labelled images that it has not learned "
                "from: spma-jax edit MODEL --calibrate=SOURCE --output=NEW_MODEL"
            )
        if (count := len(found.labels)) < FEW_EXAMPLES:
            logger.warning(f"the model is calibrated on only {count} images, and so only roughly")
        return found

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
        shape, data = self.file.input_shape, self.settings.data
        framing = Framing.of(data)
        if isinstance(image, str | os.PathLike | Image.Image):
            if self.view is None:
                raise UsageError(f"the model takes rows of {shape[0]} features, and not {image}")
            read: Any = framing.pixels if isinstance(image, Image.Image) else framing.read
            return read(image, shape)
        if np.shape(image)[2:] == (4,) and self.view and np.asarray(image).dtype == np.uint8:
            return framing.resized(np.asarray(image), shape)  # It has transparency.
        try:
            given = {"the input": np.asarray(image)[None]}
            (inputs,) = clean_inputs(given, data.pixel_range)[0]
        except ValueError as error:
            raise UsageError(str(error)) from error
        if inputs.shape != shape and {inputs.ndim, len(shape)} != {3}:
            raise UsageError(f"the model takes inputs of {shape}, and not {inputs.shape}")
        return framing.resized(inputs, shape) if self.view else inputs

    def stored_inputs(self, images: Any) -> np.ndarray:
        """`stored_input` of each. An input from `Model.preprocess` is not cropped a second time."""
        if isinstance(images, str | os.PathLike | Image.Image) or not hasattr(images, "__iter__"):
            raise UsageError("expected several inputs. Put a single one in a list.")
        margin = self.file.input_shape[0] - self.batch_shape[0]
        padding = (margin // 2, margin - margin // 2)

        def stored(image: Any) -> np.ndarray:
            is_cropped = isinstance(image, _Cropped) and image.shape == self.batch_shape
            if is_cropped and image.dtype == np.uint8:
                return np.pad(image, (padding, padding, (0, 0)), mode="reflect")
            return self.stored_input(image)

        if not (inputs := list(map(stored, images))):
            raise UsageError("expected one or more inputs, but got none")
        return np.stack(inputs)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """Of one input in a batch for `on_batch`."""
        shape, size = self.file.input_shape, self.view and self.view.size
        return (size, size, shape[-1]) if size else shape

    @property
    def batch_type(self) -> str:
        return "uint8" if self.view else "float32"

    def cropped(self, stored: np.ndarray) -> np.ndarray:
        if not self.view or stored.shape == self.batch_shape:
            return stored
        return centre_crop(stored, self.view.size).view(_Cropped)

    def on_batch(self, function: RowFunction, images: ArrayLike) -> jax.Array:
        """Applies a method of the predictor, in a way that can be traced."""
        try:
            images, view = jnp.asarray(images), self.view
        except (TypeError, ValueError) as error:
            raise UsageError(
                "expected one array, as from np.stack([model.preprocess(x) for x in images])"
            ) from error
        if images.shape[1:] != self.batch_shape or (view and images.dtype != jnp.uint8):
            raise UsageError(
                f"expected a batch of {'uint8 ' * bool(view)}{self.batch_shape}, as `preprocess` "
                f"gives, but got {images.dtype} {images.shape}"
            )
        batch = Dataset(images, None, np.uint32(0), view, is_window=True)
        if frozen := self.extractor:
            rows = jitted(_apply, frozen_features, frozen.network)(frozen.learner, batch)
            batch = batch.replace(inputs=rows, view=None)
        return jitted(_apply, function, self.predictor)(self.on_device, batch)

    def rows(self, inputs: Any, cached: bool = True) -> Any:
        """Stored inputs as the predictor takes them, which with an extractor is as features."""
        if not self.extractor:
            return inputs
        return self.extractor.features(inputs)[0] if cached else self.extractor.computed(inputs)

    def as_rows(self, domain: Domain) -> Domain:
        return self.extractor.domain(domain) if self.extractor else domain

    def row_scores(self, rows: Any) -> np.ndarray:
        """Scores `rows`, exactly as a run scores its test set."""
        return map_rows(type(self.predictor).scores, *self._to_map(rows))

    def row_features(self, rows: Any) -> np.ndarray:
        return map_rows(type(self.predictor).features, *self._to_map(rows))

    def scores_in_blocks(self, inputs: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields indices into stored inputs and their scores, few enough to fit in memory."""
        rows = self.rows(inputs)
        for block in blocks_to_score(len(rows), len(self.file.class_names)):
            yield block, self.row_scores(rows[block])

    def assess(self, rows: Any) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows' scores, and how familiar each is as any class."""
        scores, familiarity = assessed(*self._to_map(rows))
        return scores, familiarity.max(1)

    def calibration_on(self, split: Split) -> Calibration | None:
        predictor, model, data, rows = self._to_map(self.rows(split.inputs))
        return Calibration.measured(predictor, model, data.replace(labels=split.labels), rows)

    def _to_map(self, rows: Any) -> tuple[Predictor, Learner, Dataset, np.ndarray]:
        data = Dataset(rows, np.zeros(len(rows), np.int32), np.uint32(0), self._row_view)
        return self.predictor, self.on_device, data, np.arange(len(rows))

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
    model = replace(settings.model, factory=factory or "")
    if factory and (stored := file.notes.get("probe")):
        shape = viewed_shape(settings.data, file.input_shape)
        require_same_probe(factory, stored, probe(model, shape))
    elif factory and factory_digest(factory) != file.factory_digest:
        warnings.warn(
            f"{factory} has changed since the model was trained, and a model of format 1 cannot "
            "tell whether it still computes the same",
            stacklevel=4,
        )
    return replace(settings, model=model)


def _own_method(file: ModelFile, entry: str | None) -> OwnMethod | None:
    if not entry:
        return None
    if not is_own(file.method):
        raise UsageError(f"--method is for a method of your own, but the model's is {file.method}")
    method = OwnMethod.load(entry)
    if method.digest != file.method_digest:
        warnings.warn(f"{entry} has changed since the model was trained", stacklevel=4)
    return method


def _apply(function: RowFunction, owner: Hashable, learner: Learner, batch: Dataset) -> jax.Array:
    return function(owner, learner, batch.load(jnp.arange(len(batch.inputs))))
