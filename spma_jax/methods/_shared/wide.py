"""Linear algebra on NumPy arrays that have thousands of columns, as a random layer's do.

Narrower arrays stay in float64 on the host. Wide ones are taken in float32, in which their sums
are stored anyway, and go to the accelerator if there is one.
"""

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from spma_jax._maths import rows

_LEAST_COLUMNS = 4096


def in_working_type(array: np.ndarray) -> np.ndarray:
    return np.asarray(array, np.float32 if array.shape[1] >= _LEAST_COLUMNS else np.float64)


def product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    if _suits_accelerator(left):
        return np.array(rows.product(jnp.asarray(left), jnp.asarray(right)))
    return left @ right


def solve_with_penalty(gram: np.ndarray, penalty: float, sides: np.ndarray) -> np.ndarray:
    """Solves (gram + penalty I) x = sides."""
    try:
        return _by_cholesky(gram, penalty, sides)
    except np.linalg.LinAlgError:  # Rounding has outweighed the penalty.
        return np.linalg.solve(gram + penalty * np.eye(len(gram)), sides)


def _by_cholesky(gram: np.ndarray, penalty: float, sides: np.ndarray) -> np.ndarray:
    shifted, sides = gram.copy(), sides.astype(gram.dtype, copy=False)
    shifted[np.diag_indices_from(gram)] += penalty
    if _suits_accelerator(gram):
        with jax.default_matmul_precision("highest"):
            solved = np.asarray(jax.scipy.linalg.solve(shifted, sides, assume_a="pos"))
        if not np.isfinite(solved).all():
            raise np.linalg.LinAlgError("the matrix is not positive definite")
        return solved
    # Transposed, it lies as LAPACK takes it, and is not copied again.
    factor = scipy.linalg.cho_factor(shifted.T, lower=True, overwrite_a=True, check_finite=False)
    return scipy.linalg.cho_solve(factor, sides, check_finite=False)


def _suits_accelerator(array: np.ndarray) -> bool:
    return array.dtype == np.float32 and jax.default_backend() != "cpu"
