"""Checks and masked reductions over the rows of a batch, shared by the maths modules."""

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

# The default float32 product is TF32 on GPUs and bfloat16 on TPUs.
HIGHEST = jax.lax.Precision.HIGHEST


def as_float(values: ArrayLike) -> jax.Array:
    """Converts to the input's own float type, or to float32 if that is wider."""
    array = jnp.asarray(values)
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))


def as_rows(
    name: str, values: ArrayLike, *, rows: int | None = None, columns: int | None = None
) -> jax.Array:
    """Returns argument `name` as a float matrix, after checking its shape."""
    matrix = as_float(values)
    expected = f"({'n' if rows is None else rows}, {'d' if columns is None else columns})"
    chex.assert_shape(matrix, (rows, columns), custom_message=f"`{name}` must be {expected}")
    return matrix


def as_mask(where: ArrayLike | None, rows: int) -> jax.Array:
    """Returns the `where` argument as a boolean vector; None keeps every row."""
    mask = jnp.ones(rows, bool) if where is None else jnp.asarray(where, bool)
    chex.assert_shape(mask, (rows,), custom_message=f"`where` must be ({rows},)")
    return mask


def clear_rows(matrix: jax.Array, mask: jax.Array) -> jax.Array:
    """Zeroes the masked-out rows, so that even NaN padding reaches no value or gradient."""
    return jnp.where(mask[:, None], matrix, 0)


def masked_mean(values: jax.Array, mask: jax.Array) -> jax.Array:
    """Mean of the entries that `mask` keeps; 0 if it keeps none."""
    return jnp.sum(values, where=mask) / jnp.maximum(jnp.sum(mask, dtype=values.dtype), 1)


def centre_rows(matrix: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the kept rows minus their mean (other rows are zero), and that mean."""
    # Summing offsets from a kept row stays accurate far from the origin.
    matrix = clear_rows(matrix, mask)
    origin = jax.lax.stop_gradient(matrix[jnp.argmax(mask)])
    offsets = clear_rows(matrix - origin, mask)
    mean_offset = offsets.sum(0) / jnp.maximum(jnp.sum(mask, dtype=matrix.dtype), 1)
    return clear_rows(offsets - mean_offset, mask), origin + mean_offset


def safe_sqrt(squared: jax.Array) -> jax.Array:
    """A square root whose gradient at 0 is 0. NaN stays NaN."""
    zero = squared == 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, squared)))


def distances(points: jax.Array, others: jax.Array) -> jax.Array:
    """Euclidean distances from `points` (..., d) to `others` (m, d), shaped (..., m)."""
    # Explicit differences: |a|^2 + |b|^2 - 2ab cancels for close or far-off points.
    return safe_sqrt(jnp.sum(jnp.square(points[..., None, :] - others), axis=-1))


def all_rows(local: jax.Array, axis_name: str | None) -> jax.Array:
    """Joins the rows held by each device along `axis_name`, in device order."""
    return local if axis_name is None else jax.lax.all_gather(local, axis_name, tiled=True)


def paired_rows(
    name: str,
    student: ArrayLike,
    teacher: ArrayLike,
    where: ArrayLike | None,
    axis_name: str | None = None,
    *,
    same_width: bool = False,
    teacher_name: str | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Checks a student and teacher argument, and returns the whole batch of each and its mask."""
    student = as_rows(name, student)
    rows, width = student.shape
    columns = width if same_width else None
    teacher = as_rows(teacher_name or f"teacher_{name}", teacher, rows=rows, columns=columns)
    mask = as_mask(where, rows)
    return (
        all_rows(clear_rows(student, mask), axis_name),
        all_rows(clear_rows(jax.lax.stop_gradient(teacher), mask), axis_name),
        all_rows(mask, axis_name),
    )


def unit_rows(matrix: jax.Array) -> jax.Array:
    """Scales each row to length 1. A zero row stays zero, and has no gradient."""
    lengths = safe_sqrt(jnp.sum(jnp.square(matrix), axis=-1, keepdims=True))
    return jnp.where(lengths == 0, 0, matrix / jnp.maximum(lengths, 1e-12))


def product(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.matmul(left, right, precision=HIGHEST)


def shrunk_covariance(covariance: ArrayLike, shrinkage: ArrayLike) -> jax.Array:
    """Adds `shrinkage` times the mean variance to each variance, and at least a rounding error.

    It takes a stack of matrices too. One with no spread becomes the identity.
    """
    covariance = as_float(covariance)
    dim, dtype = covariance.shape[-1], covariance.dtype
    variance = jnp.trace(covariance, axis1=-2, axis2=-1) / dim
    added = jnp.maximum(shrinkage, 4 * dim * jnp.finfo(dtype).eps) * variance
    added = jnp.where(variance == 0, 1, added).astype(dtype)
    return covariance + added[..., None, None] * jnp.eye(dim, dtype=dtype)
