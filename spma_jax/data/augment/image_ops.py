"""Jittable operations on one float (height, width, channels) image in [0, 1]."""

import math
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from spma_jax.settings.shift import ImageShift

Pixels = TypeVar("Pixels", jax.Array, np.ndarray)


def shift_image(key: jax.Array, image: jax.Array, shift: ImageShift) -> jax.Array:
    """Applies SPMA's synthetic shift: a warp, a blur, noise and a clamp."""
    blurred = blur(warp(image, shift), shift.blur_sigma)
    return jnp.clip(blurred + shift.noise * jax.random.normal(key, image.shape, image.dtype), 0, 1)


def warp(image: jax.Array, shift: ImageShift) -> jax.Array:
    """Rotates, scales and moves the image about its centre. Bilinear, and black outside."""
    height, width, _ = image.shape
    centre_row, centre_column = (height - 1) / 2, (width - 1) / 2
    rows, columns = np.mgrid[:height, :width]
    u, v = columns - centre_column - shift.right, rows - centre_row - shift.down
    angle = math.radians(shift.degrees)
    cos, sin = math.cos(angle) / shift.scale, math.sin(angle) / shift.scale
    corners, weights = _bilinear_taps(
        centre_row + v * cos - u * sin, centre_column + u * cos + v * sin
    )
    # The paper's images were warped with a fill mask, which fades their edges a second time.
    weights = (weights * weights.sum(0))[..., None].astype(image.dtype)
    pixels = image.reshape(height * width, -1)
    first, *others = (weight * pixels[at] for weight, at in zip(weights, corners, strict=True))
    return sum(others, first)


def _bilinear_taps(rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the flat index and the weight of each point's four pixels. Those outside weigh 0."""
    points, sides = np.stack([rows, columns], -1), np.array(rows.shape)
    corners = np.floor(points).astype(np.int32) + np.reshape([*np.ndindex(2, 2)], (4, 1, 1, 2))
    weights = ((1 - np.abs(points - corners)) * ((corners >= 0) & (corners < sides))).prod(-1)
    return corners.clip(0, sides - 1) @ [sides[1], 1], weights


def blur(image: jax.Array, sigma: float) -> jax.Array:
    """Applies a 3x3 Gaussian blur with mirrored edges. A sigma of 0 changes nothing."""
    if sigma == 0:
        return image
    side = math.exp(-0.5 / sigma**2)
    padded = jnp.pad(image, ((1, 1), (1, 1), (0, 0)), mode="reflect")
    rows = padded[1:-1] + side * (padded[:-2] + padded[2:])
    return (rows[:, 1:-1] + side * (rows[:, :-2] + rows[:, 2:])) / (1 + 2 * side) ** 2


def random_crop(
    key: jax.Array, image: jax.Array, padding: int, mode: str = "constant"
) -> jax.Array:
    """Pads the image, in black by default, and crops it back to its size at a random offset."""
    padded = jnp.pad(image, ((padding, padding), (padding, padding), (0, 0)), mode)
    top, left = jax.random.randint(key, (2,), 0, 2 * padding + 1)
    return jax.lax.dynamic_slice(padded, (top, left, 0), image.shape)


def random_resized_crop(key: jax.Array, image: jax.Array, size: int, min_area: float) -> jax.Array:
    """Crops a square image at random, with an aspect ratio up to 4/3, and resizes to `size`."""
    area_key, ratio_key, corner_key = jax.random.split(key, 3)
    area = jax.random.uniform(area_key, minval=min_area)
    ratio = (4 / 3) ** jax.random.uniform(ratio_key, minval=-1)
    sides = jnp.minimum(jnp.sqrt(area * jnp.array([1 / ratio, ratio])), 1) * len(image)
    corner = jax.random.uniform(corner_key, (2,)) * (len(image) - sides)
    return _resized_window(image, corner, sides, size)


def photo_corner(image: jax.Array) -> jax.Array:
    """Returns the row and column at which a photo starts inside its black frame."""
    return jnp.stack([image.any((1, 2)).argmax(), image.any((0, 2)).argmax()])


def random_photo_crop(
    key: jax.Array, image: jax.Array, start: jax.Array, size: int, min_area: float
) -> jax.Array:
    """Crops a framed photo as `random_resized_crop` does, by the first of ten draws that fits."""
    area_key, ratio_key, corner_key = jax.random.split(key, 3)
    start = start + 1  # Otherwise the interpolation would blend the frame in.
    room = len(image) - 2 * start
    areas = room.prod() * jax.random.uniform(area_key, (10, 1), minval=min_area)
    ratios = (4 / 3) ** jax.random.uniform(ratio_key, (10, 1), minval=-1)
    draws = jnp.sqrt(areas * jnp.hstack([1 / ratios, ratios]))
    sides = jnp.minimum(draws[(draws <= room).all(1).argmax()], room)
    corner = start + jax.random.uniform(corner_key, (2,)) * (room - sides)
    return _resized_window(image, corner, sides, size)


def _resized_window(image: jax.Array, corner: jax.Array, sides: jax.Array, size: int) -> jax.Array:
    scale, shape = size / sides, (size, size, image.shape[-1])
    return jax.image.scale_and_translate(image, shape, (0, 1), scale, -corner * scale, "linear")


def centre_crop(image: Pixels, size: int) -> Pixels:
    """Returns the central `size` x `size` pixels of a square image."""
    start = (len(image) - size) // 2
    return image[start : start + size, start : start + size]


def random_flip(key: jax.Array, image: jax.Array) -> jax.Array:
    return jnp.where(jax.random.bernoulli(key), image[:, ::-1], image)
