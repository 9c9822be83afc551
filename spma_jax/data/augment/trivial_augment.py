"""TrivialAugmentWide (Müller and Hutter, 2021), with the pixel arithmetic of Pillow.

Under vmap every branch runs for every image. So the 14 operations are folded into three kinds:
a warp, a blend and a look-up table. A CPU takes the images in turn, and runs only the kind drawn.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates

_KINDS = (
    ("identity",),
    ("shear_x", "shear_y", "translate_x", "translate_y", "rotate"),
    ("brightness", "colour", "contrast", "sharpness"),
    ("posterize", "solarize", "autocontrast", "equalize"),
)
OPERATIONS = tuple(name for kind in _KINDS for name in kind)
TOP_LEVEL = 30

_LUMA = np.array([19595, 38470, 7471], np.float32) / 65536
# Pillow truncates. The slack keeps a float32 such as 4.9999 from truncating to 4.
_ROUNDING_SLACK = 1e-3


def trivial_augment(key: jax.Array, image: jax.Array) -> jax.Array:
    """Applies one random operation at a random strength to a float (height, width, c) image."""
    limits = jnp.array([len(OPERATIONS), TOP_LEVEL + 1, 2])
    operation, level, negate = jax.random.randint(key, (3,), 0, limits)
    pixels = apply_operation(jnp.round(255 * image), operation, level, 1 - 2 * negate)
    return pixels.astype(image.dtype) / 255


def apply_operation(
    pixels: jax.Array, operation: jax.Array, level: jax.Array, sign: jax.Array
) -> jax.Array:
    """Applies `OPERATIONS[operation]` at a level of 0 to 30 to float pixels in 0..255."""
    in_turn = jax.custom_batching.sequential_vmap(_apply)
    return jax.lax.platform_dependent(pixels, operation, level, sign, cpu=in_turn, default=_apply)


def _apply(pixels: jax.Array, operation: jax.Array, level: jax.Array, sign: jax.Array) -> jax.Array:
    chosen = {name: operation == index for index, name in enumerate(OPERATIONS)}
    look_up = jax.vmap(_look_up, (2, None, None), 2)
    branches = (
        lambda: pixels,
        lambda: _warp(pixels, chosen, level, sign),
        lambda: _blend(pixels, chosen, 1 + sign * 0.99 * level / TOP_LEVEL),
        lambda: look_up(pixels.astype(jnp.int32), chosen, level).astype(pixels.dtype),
    )
    kind = sum(index * chosen[name] for index, names in enumerate(_KINDS) for name in names)
    return jax.lax.switch(kind, branches)


def _warp(
    pixels: jax.Array, chosen: dict[str, jax.Array], level: jax.Array, sign: jax.Array
) -> jax.Array:
    height, width, _ = pixels.shape
    y, x = np.mgrid[:height, :width].astype(np.float32) + 0.5
    shear, offset = sign * 0.99 * level / TOP_LEVEL, sign * (32 * level // TOP_LEVEL)
    angle = chosen["rotate"] * sign * np.radians(135) * level / TOP_LEVEL
    cos, sin, u, v = jnp.cos(angle), jnp.sin(angle), x - width / 2, y - height / 2
    # Rotation is about the centre, but shear about the top left corner.
    columns = width / 2 + u * cos - v * sin
    rows = height / 2 + u * sin + v * cos
    columns += chosen["shear_x"] * shear * y - chosen["translate_x"] * offset
    rows += chosen["shear_y"] * shear * x - chosen["translate_y"] * offset

    def sample(plane: jax.Array) -> jax.Array:
        return map_coordinates(plane, [rows - 0.5, columns - 0.5], order=1, mode="nearest")

    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    return jnp.where(inside[..., None], _truncate(jax.vmap(sample, 2, 2)(pixels)), 0)


def _blend(pixels: jax.Array, chosen: dict[str, jax.Array], factor: jax.Array) -> jax.Array:
    """Moves the image towards or away from a black, grey, flat or smoothed version of itself."""
    is_colour = pixels.shape[-1] == 3
    grey = jnp.floor((pixels * _LUMA).sum(-1, keepdims=True) + 0.5) if is_colour else pixels
    padded = jnp.pad(pixels, ((1, 1), (1, 1), (0, 0)))
    rows = padded[:-2] + padded[1:-1] + padded[2:]
    smoothed = (rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:] + 4 * pixels) / 13
    is_border = np.ones((*pixels.shape[:2], 1), bool)
    is_border[1:-1, 1:-1] = False
    versions = {
        "brightness": jnp.zeros(()),
        "colour": grey,
        "contrast": jnp.floor(grey.mean() + 0.5),
        "sharpness": jnp.where(is_border, pixels, jnp.round(smoothed)),
    }
    base = pixels
    for name, version in versions.items():
        base = jnp.where(chosen[name], version, base)
    return _truncate(base + factor * (pixels - base))


def _look_up(plane: jax.Array, chosen: dict[str, jax.Array], level: jax.Array) -> jax.Array:
    values, lowest, highest = jnp.arange(256), plane.min(), plane.max()
    histogram = jax.lax.platform_dependent(plane, tpu=count_by_product, default=count_by_scatter)
    darker, step = jnp.cumsum(histogram) - histogram, (plane.size - histogram[highest]) // 255
    dropped_bits = jnp.int32(level + 2) // 5
    tables = {
        "posterize": values >> dropped_bits << dropped_bits,
        "solarize": jnp.where(TOP_LEVEL * values < 255 * (TOP_LEVEL - level), values, 255 - values),
        "autocontrast": jnp.where(
            highest > lowest, 255 * (values - lowest) // jnp.maximum(highest - lowest, 1), values
        ),
        "equalize": jnp.where(step > 0, (darker + step // 2) // jnp.maximum(step, 1), values),
    }
    table = jnp.select([chosen[name] for name in tables], list(tables.values()), values)
    table = jnp.clip(table, 0, 255)
    return jax.lax.platform_dependent(table, plane, tpu=read_by_product, default=read_by_gather)


def count_by_scatter(plane: jax.Array) -> jax.Array:
    return jnp.bincount(plane.ravel(), length=256)


def read_by_gather(table: jax.Array, plane: jax.Array) -> jax.Array:
    return table[plane]


def count_by_product(plane: jax.Array) -> jax.Array:
    """Computes the histogram by a matrix product, since a TPU may scatter one value at a time."""
    counts = jnp.einsum("yxh,yxl->hl", *_hex_digits(plane), preferred_element_type=jnp.float32)
    return counts.ravel().astype(int)


def read_by_product(table: jax.Array, plane: jax.Array) -> jax.Array:
    high, low = _hex_digits(plane)
    return jnp.sum(high @ table.reshape(16, 16).astype(high.dtype) * low, -1).astype(table.dtype)


def _hex_digits(plane: jax.Array) -> list[jax.Array]:
    """Returns each pixel's two hex digits, one-hot. bfloat16 is exact for integers up to 256."""
    return [jax.nn.one_hot(digit, 16, dtype=jnp.bfloat16) for digit in jnp.divmod(plane, 16)]


def _truncate(pixels: jax.Array) -> jax.Array:
    return jnp.clip(jnp.floor(pixels + _ROUNDING_SLACK), 0, 255)
