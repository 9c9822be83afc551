"""Converts a program's arrays, paths, Pillow images and texts to a model's stored inputs."""

import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from spma_jax.data import sources
from spma_jax.data.augment.image_ops import centre_crop
from spma_jax.data.conventions import clean_inputs
from spma_jax.data.readers.listing import is_image
from spma_jax.data.readers.photos import Framing, upright_shape
from spma_jax.data.texts import Tokenizer
from spma_jax.settings.run import Settings
from spma_jax.system.errors import UsageError
from spma_jax.system.threads import in_parallel

Photo = str | os.PathLike | Image.Image
Example = Photo | ArrayLike
Examples = ArrayLike | Iterable[Example]

_ENOUGH_TO_TELL = 100


class _Cropped(np.ndarray):
    """Pixels from `Model.preprocess`, which no shape tells from a photo of the network's size."""

    __array_priority__ = 1.0  # So that `np.stack` keeps the type.


class InputForm(NamedTuple):
    """How a model stores its inputs: as float32 rows, uint8 images before any crop, or tokens."""

    settings: Settings
    shape: tuple[int, ...]
    tokenizer: Tokenizer | None = None

    @classmethod
    def chosen_for(
        cls, examples: Examples, settings: Settings, tokenizer: Tokenizer | None
    ) -> "InputForm":
        """Returns the form for a new model, whose first data those are."""
        given, data = several(examples), settings.data
        if tokenizer:
            return cls(settings, (tokenizer.settings.max_tokens,), tokenizer)
        if settings.model.row_shape:
            return cls(settings, (math.prod(settings.model.row_shape),))
        if isinstance(given, list):
            shape = sources.choose_shape(data, settings.model.stem, _shapes(given))
        else:
            shape = _cleaned(
                given[:1] if given.ndim == 2 else np.zeros_like(given[:1], "u1"), ()
            ).shape[1:]
        return cls(settings, sources.stored_shape(shape, data))

    @property
    def has_images(self) -> bool:
        return len(self.shape) > 1

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of one input from `preprocess`."""
        data = self.settings.data
        if self.has_images and data.crops_a_window:
            return data.image_size, data.image_size, self.shape[-1]
        return self.settings.model.row_shape or self.shape

    @property
    def batch_type(self) -> str:
        return "int32" if self.tokenizer else "uint8" if self.has_images else "float32"

    @property
    def input_name(self) -> str:
        return "token_ids" if self.tokenizer else "images" if self.has_images else "features"

    def preprocess(self, example: Example) -> np.ndarray:
        stored = self.one(example)
        if not self.has_images or stored.shape == self.batch_shape:
            return stored.reshape(self.batch_shape)
        return centre_crop(stored, self.batch_shape[0]).view(_Cropped)

    def one(self, example: Example) -> np.ndarray:
        if self.tokenizer:
            return self.tokenizer([example], ["the input"])[0]  # type: ignore[list-item]
        shape, framing = self.shape, Framing.of(self.settings.data)
        if isinstance(example, Photo):
            if not self.has_images:
                raise UsageError(f"the model takes rows of {shape[0]} features, and not {example}")
            is_open = isinstance(example, Image.Image)
            return framing.pixels(example, shape) if is_open else framing.read(example, shape)  # type: ignore[arg-type]
        array = np.asarray(example)
        if not self.has_images:
            return self._rows(array[None])[0]
        if array.shape[2:] == (4,) and array.dtype == np.uint8:  # It has transparency.
            return framing.resized(array, shape)
        if array.ndim < 2:
            raise UsageError(
                f"the model takes inputs of {shape}, and not {array.shape}. Prepare them as its "
                "training data was."
            )
        return framing.resized(_cleaned(array[None], self.settings.data.pixel_range)[0], shape)

    def all(self, examples: Examples) -> np.ndarray:
        """Returns the stored inputs. One from `preprocess` is not cropped a second time."""
        given = several(examples, () if self.tokenizer else self.batch_shape)
        if self.tokenizer:
            return self.tokenizer(given, [f"text {row}" for row in range(len(given))])  # type: ignore[arg-type]
        if isinstance(given, np.ndarray) and not self.has_images:
            return self._rows(given)
        margin = self.shape[0] - self.batch_shape[0]
        padding = (margin // 2, margin - margin // 2)

        def stored(example: Any) -> np.ndarray:
            is_cropped = isinstance(example, _Cropped) and example.shape == self.batch_shape
            if is_cropped and example.dtype == np.uint8:
                return np.pad(example, (padding, padding, (0, 0)), mode="reflect")
            return self.one(example)

        if isinstance(given, np.ndarray) and given.ndim > 2 and given.shape[3:] != (4,):
            # Together, so that a dark image keeps the others' scale.
            given = _cleaned(given, self.settings.data.pixel_range)
            if given.shape[1:] == self.shape and not self.settings.data.margin:
                return given
        is_slow = len(given) > 1 and isinstance(given[0], str | os.PathLike)
        return np.stack([*(in_parallel if is_slow else map)(stored, given)])

    def _rows(self, rows: np.ndarray) -> np.ndarray:
        if rows.shape[1:] != self.batch_shape:
            raise UsageError(
                f"the model takes inputs of {self.batch_shape}, and not {rows.shape[1:]}. Prepare "
                "them as its training data was."
            )
        if self.settings.model.row_shape and rows.dtype == np.uint8:
            raise UsageError("the model learned from floats, so scale these bytes as those were")
        return _cleaned(rows.reshape(len(rows), -1), ())


def several(examples: Any, one_shape: tuple[int, ...] = ()) -> np.ndarray | list[Example]:
    """Returns examples as one array of numbers, or else as a list. It refuses a single one."""
    if isinstance(examples, Photo) or not hasattr(examples, "__iter__"):
        raise UsageError("expected several inputs. Put a single one in a list.")
    items = np.asanyarray(examples) if hasattr(examples, "shape") else list(examples)
    if isinstance(items, list) and not any(isinstance(item, Photo | _Cropped) for item in items):
        is_stack = (
            len({(np.shape(item), np.asarray(item).dtype == np.uint8) for item in items}) == 1
        )
        items = np.asarray(items) if is_stack else items
    if isinstance(items, np.ndarray) and not items.ndim:
        raise UsageError(f"expected an array of several inputs, but got {type(examples).__name__}")
    if not len(items):
        raise UsageError("expected one or more inputs, but got none")
    if isinstance(items, list) or (items.ndim == 1 and items.dtype.kind in "OUT"):
        return list(items)
    if items.dtype.kind == "O" and all(isinstance(v, int | float | np.number) for v in items.flat):
        items = items.astype(np.float32)  # as a table with a column of booleans gives
    if items.ndim == 1 or (one_shape and is_one_input(items.shape, one_shape)):
        raise UsageError(
            f"an array of {items.shape} is one example without its batch axis. Pass x[None], or if "
            "it is one feature of many examples, x[:, None]."
        )
    return items


def are_texts(examples: np.ndarray | list[Example]) -> bool:
    """Returns True for strings, unless most of the first ones name images or files."""
    first = [each for each in examples[:_ENOUGH_TO_TELL] if isinstance(each, str)]
    files = sum(is_image(Path(each)) or os.path.isfile(each) for each in first)
    return 2 * files < len(first)


def is_one_input(shape: tuple[int, ...], expected: tuple[int, ...]) -> bool:
    """Returns True for a single input. Three axes are one, unless they can only be grey images."""
    if shape == expected:
        return True
    if len(expected) != 3 or len(shape) != 3:
        return len(shape) < min(len(expected) + 1, 3)
    if shape[2] in (1, 3):
        return True
    return (shape[2] == 4 and shape[1:] != expected[:2]) or shape[0] == expected[2] == 3


def _cleaned(array: np.ndarray, pixel_range: tuple[float, ...]) -> np.ndarray:
    try:
        return clean_inputs({"the input": array}, pixel_range)[0]
    except ValueError as error:
        raise UsageError(str(error)) from error


def _shapes(examples: list[Example]) -> Iterator[tuple[int, ...]]:
    for each in examples:
        if isinstance(each, str | os.PathLike):
            yield upright_shape(each)
        elif isinstance(each, Image.Image):
            yield each.height, each.width, 3
        else:
            yield *np.shape(each)[:2], 3
