"""Checks and masked reductions over the rows of a batch. A row is a vector on the last axis."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

# The default float32 product is TF32 on GPUs and bfloat16 on TPUs.
HIGHEST = jax.lax.Precision.HIGHEST


def as_float(values: ArrayLike) -> jax.Array:
    """Converts to the input's own float type, or to float32 if that is wider."""
    array = jnp.asarray(values)
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))


def as_rows(
    name: str,
    values: ArrayLike,
    *,
    leading: tuple[int, ...] | None = None,
    columns: int | None = None,
) -> jax.Array:
    """Returns argument `name` as floats, after checking its leading axes and its last one."""
    rows = as_float(values)
    shape = (..., None) if leading is None else leading
    axes = ("...", "n") if leading is None else leading
    expected = ", ".join(map(str, (*axes, "d" if columns is None else columns)))
    chex.assert_shape(rows, (*shape, columns), custom_message=f"`{name}` must be ({expected})")
    return rows


def known_values(values: ArrayLike) -> np.ndarray | None:
    """Returns the values as a NumPy array, or None if they are traced or lie on other hosts."""
    for leaf in jax.tree.leaves(values):
        if isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "is_fully_addressable", True):
            return None
    return np.asarray(values)


def as_mask(where: ArrayLike | None, shape: tuple[int, ...]) -> jax.Array:
    """Returns the `where` argument as booleans. None keeps every row."""
    if where is None:
        return jnp.ones(shape, bool)
    given = jnp.asarray(where)
    chex.assert_shape(given, shape, custom_message=f"`where` must be {shape}")
    values = known_values(where) if jnp.issubdtype(given.dtype, jnp.floating) else None
    if values is not None and ((values != 0) & (values != 1)).any():
        raise ValueError("`where` is a mask and takes no weights: give booleans, or only 0 and 1")
    return given.astype(bool)


def as_labels(name: str, values: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    """Returns argument `name` after checking that it has one integer for each row."""
    labels = jnp.asarray(values)
    chex.assert_shape(labels, shape, custom_message=f"`{name}` must be {shape}")
    chex.assert_type(labels, int, custom_message=f"`{name}` must be integers")
    return labels.astype(int)


def known_labels(labels: ArrayLike, where: ArrayLike | None) -> np.ndarray:
    """Returns the distinct labels of the kept rows, or an empty array if they are not known yet."""
    values, mask = known_values(labels), known_values(True if where is None else where)
    if values is None or mask is None:
        return np.zeros(0, int)
    return np.unique(values[np.broadcast_to(mask != 0, values.shape)])


def masked_rows(
    name: str, values: ArrayLike, where: ArrayLike | None, columns: int | None = None
) -> tuple[jax.Array, jax.Array]:
    """Returns checked rows, of which the masked ones are zero, and their mask."""
    rows = as_rows(name, values, columns=columns)
    mask = as_mask(where, rows.shape[:-1])
    return clear_rows(rows, mask), mask


def teacher_rows(
    name: str, values: ArrayLike, mask: jax.Array, columns: int | None = None
) -> jax.Array:
    """Returns the teacher's checked rows, with the masked ones zero and the gradient stopped."""
    rows = as_rows(name, values, leading=mask.shape, columns=columns)
    return clear_rows(jax.lax.stop_gradient(rows), mask)


def clear_rows(rows: jax.Array, mask: jax.Array) -> jax.Array:
    """Zeroes the masked-out rows, so that even NaN padding reaches no value or gradient."""
    return jnp.where(mask[..., None], rows, 0)


def masked_mean(values: jax.Array, mask: jax.Array, axis_name: str | None = None) -> jax.Array:
    """Returns the mean of the entries that `mask` keeps, across `axis_name`, or 0 if none."""
    total, count = jnp.sum(values, where=mask), jnp.sum(mask, dtype=values.dtype)
    if axis_name is not None:
        total, count = jax.lax.psum(total, axis_name), jax.lax.psum(count, axis_name)
    return total / jnp.maximum(count, 1)


def cross_entropy(logits: jax.Array, labels: jax.Array, mask: jax.Array) -> jax.Array:
    return masked_mean(optax.losses.softmax_cross_entropy_with_integer_labels(logits, labels), mask)


def centre_rows(rows: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the kept (..., n, d) rows minus their mean (others are zero), and that mean."""
    # Summing offsets from a kept row stays accurate far from the origin.
    rows, first = clear_rows(rows, mask), jnp.argmax(mask, axis=-1)[..., None, None]
    origin = jnp.take_along_axis(jax.lax.stop_gradient(rows), first, axis=-2, mode="clip")
    offsets = clear_rows(rows - origin, mask)
    count = jnp.sum(mask, axis=-1, dtype=rows.dtype)[..., None, None]
    mean_offset = offsets.sum(-2, keepdims=True) / jnp.maximum(count, 1)
    return clear_rows(offsets - mean_offset, mask), (origin + mean_offset)[..., 0, :]


def safe_sqrt(squared: jax.Array) -> jax.Array:
    """Returns the square root, with a gradient of 0 at 0. NaN stays NaN."""
    zero = squared == 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, squared)))


def unit_rows(rows: jax.Array) -> jax.Array:
    """Scales each row to length 1. A zero row stays zero, and has no gradient."""
    lengths = safe_sqrt(jnp.sum(jnp.square(rows), axis=-1, keepdims=True))
    return jnp.where(lengths == 0, 0, rows / jnp.maximum(lengths, 1e-12))


def product(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.matmul(left, right, precision=HIGHEST)
