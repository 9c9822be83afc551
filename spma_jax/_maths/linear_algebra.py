"""Linear algebra that takes NumPy's arrays or JAX's, so that one formula serves both.

NumPy has float64 and compiles nothing as classes arrive. Its wide float32 products and solves go
to the accelerator, if there is one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from spma_jax._maths import rows as jax_rows

Array = Any  # NumPy's or JAX's

_WIDE = 3000  # columns


def namespace(*trees: object) -> Any:
    """Returns `jax.numpy` if any leaf is a JAX array, and otherwise `numpy`."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else np


def host_type(columns: int) -> type:
    """Returns float64, or for a wide matrix float32, in which a model stores it anyway."""
    return np.float32 if columns >= _WIDE else np.float64


def product(left: Array, right: Array) -> Array:
    if namespace(left, right) is jnp:
        return jax_rows.product(left, right)
    if _suits_accelerator(left, right.shape[-1]):
        return np.array(jax_rows.product(jnp.asarray(left), jnp.asarray(right)))
    return left @ right


def gram(rows: Array) -> Array:
    return product(rows.T, rows)


def unit_rows(rows: Array) -> Array:
    """Scales each row to length 1. A zero row stays zero."""
    if namespace(rows) is jnp:
        return jax_rows.unit_rows(rows)
    return rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-12)


def class_sums(rows: Array, labels: Array, weights: Array, classes: int) -> Array:
    """Returns the weighted sum of each class's rows."""
    if namespace(rows, labels, weights) is jnp:
        return jax.ops.segment_sum(weights[:, None] * rows, labels, classes)
    places = labels, np.arange(len(rows))
    return scipy.sparse.csr_array((weights, places), (classes, len(rows))) @ rows


def class_grams(rows: Array, labels: Array, classes: int) -> Array:
    """Returns the Gram matrix of each class's rows."""
    if namespace(rows, labels) is jnp:
        masked = lambda label: gram(jnp.where((labels == label)[:, None], rows, 0))  # noqa: E731
        return jax.lax.map(masked, jnp.arange(classes))
    grams = np.zeros((classes, rows.shape[1], rows.shape[1]), rows.dtype)
    for label in np.unique(labels):
        grams[label] = gram(rows[labels == label])
    return grams


def map_classes(function: Callable[..., Array], counts: Array, matrices: Array) -> Array:
    """Returns `function(count, matrix)` for each class, one at a time. Empty ones get zeros."""
    if namespace(counts, matrices) is jnp:
        found = jax.lax.map(lambda pair: function(*pair), (jnp.maximum(counts, 1e-30), matrices))
        return jnp.where(counts[:, None, None] > 0, found, 0)
    found = np.zeros_like(matrices)
    for label in np.flatnonzero(counts):
        found[label] = function(counts[label], matrices[label].astype(np.float64))
    return found


def inverse_factor(matrix: Array) -> Array:
    """Returns the inverse of a positive definite matrix's lower Cholesky factor."""
    xp = namespace(matrix)
    solve = (jax.scipy if xp is jnp else scipy).linalg.solve_triangular
    with jax.default_matmul_precision("highest"):
        return solve(
            xp.linalg.cholesky(matrix), xp.eye(len(matrix), dtype=matrix.dtype), lower=True
        )


class Solution(NamedTuple):
    values: Array
    log_determinant: Array  # of the matrix with its penalty


def solve_with_penalty(matrix: Array, penalty: Array, sides: Array) -> Solution:
    """Solves (matrix + penalty I) x = sides, for a positive semi-definite matrix."""
    if namespace(matrix, penalty, sides) is jnp:
        return _solve_on_device(matrix, penalty, sides)
    sides = sides.astype(matrix.dtype, copy=False)
    if _suits_accelerator(matrix, len(matrix)):
        return jax.device_get(_solve_on_device(matrix, np.float32(penalty), sides))
    shifted = matrix.copy()
    shifted[np.diag_indices_from(matrix)] += penalty
    if len(matrix) < _WIDE // 2:  # SciPy has a BLAS of its own, whose threads would fight NumPy's.
        return _by_elimination(shifted, sides)
    try:  # Transposed, it lies as LAPACK takes it, and is not copied again.
        factor = scipy.linalg.cho_factor(shifted.T, True, overwrite_a=True, check_finite=False)
    except np.linalg.LinAlgError:  # Rounding has outweighed the penalty.
        return _by_elimination(matrix + penalty * np.eye(len(matrix)), sides)
    values = scipy.linalg.cho_solve(factor, sides, check_finite=False)
    return Solution(values, 2 * np.log(factor[0].diagonal(), dtype=float).sum())


@jax.jit
def _solve_on_device(matrix: Array, penalty: Array, sides: Array) -> Solution:
    shifted = matrix + penalty * jnp.eye(len(matrix), dtype=matrix.dtype)
    with jax.default_matmul_precision("highest"):
        factor = jnp.linalg.cholesky(shifted)
        values = jax.scipy.linalg.cho_solve((factor, True), sides)
        found = Solution(values, 2 * jnp.log(factor.diagonal()).sum())
        is_sound = jnp.isfinite(found.log_determinant)
        return jax.lax.cond(is_sound, lambda: found, lambda: _by_elimination(shifted, sides))


def _by_elimination(matrix: Array, sides: Array) -> Solution:
    linalg = namespace(matrix).linalg
    return Solution(linalg.solve(matrix, sides), linalg.slogdet(matrix)[1])


def _suits_accelerator(array: np.ndarray, columns: int) -> bool:
    is_wide = array.dtype == np.float32 and host_type(columns) is np.float32
    return is_wide and jax.default_backend() != "cpu"
