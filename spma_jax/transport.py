"""GATF's analytic anchor: the affine map from an old feature space to a new one.

>>> old = jax.random.normal(jax.random.key(0), (500, 8))
>>> anchor = fit_anchor(old, 2 * old + 1, rho=0.0)
>>> bool(jnp.allclose(anchor(old), 2 * old + 1, atol=1e-4))
True
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from spma_jax._rows import as_float, as_mask, as_rows, centre_rows, product

__all__ = ["AffineMap", "fit_anchor", "solve_psd_sylvester", "update_anchor"]

# How far eigh can move an eigenvalue, in units of the largest one's rounding error.
_EIGENVALUE_NOISE = 4


class AffineMap(NamedTuple):
    """Maps rows z to z @ matrix + bias when called. A pytree."""

    matrix: jax.Array  # (d, e)
    bias: jax.Array  # (e,)

    def __call__(self, features: ArrayLike) -> jax.Array:
        rows = as_float(features)
        matrix, bias = (jnp.asarray(field, rows.dtype) for field in self)
        return product(rows, matrix) + bias


def solve_psd_sylvester(a: ArrayLike, b: ArrayLike, c: ArrayLike, *, rho: float) -> jax.Array:
    """The (d, e) x with a @ x + rho * x @ b = c, for symmetric positive semi-definite a and b.

    Where the equation is singular to working precision, it returns the smallest least-squares
    solution. Its gradient is the equation's own, and does not pass through the eigenvectors.
    """
    c = as_rows("c", c)
    a = as_rows("a", a, rows=c.shape[0], columns=c.shape[0])
    b = as_rows("b", b, rows=c.shape[1], columns=c.shape[1])
    dtype = jnp.result_type(a, b, c)
    a, b, c = a.astype(dtype), jnp.asarray(rho, dtype) * b, c.astype(dtype)
    (a_values, v), (b_values, u) = (jnp.linalg.eigh(jax.lax.stop_gradient(m)) for m in (a, b))
    denominators = a_values[:, None] + b_values
    singular = denominators <= _EIGENVALUE_NOISE * jnp.finfo(dtype).eps * denominators.max()

    def solve(_: object, right_side: jax.Array) -> jax.Array:
        spectral = product(product(v.T, right_side), u) / jnp.where(singular, jnp.inf, denominators)
        return product(product(v, spectral), u.T)

    return jax.lax.custom_linear_solve(
        lambda x: product(a, x) + product(x, b), c, solve, symmetric=True
    )


def fit_anchor(
    old_features: ArrayLike,
    new_features: ArrayLike,
    *,
    rho: float = 0.01,
    solver: str = "sylvester",
    where: ArrayLike | None = None,
) -> AffineMap:
    """Fits the map from (n, d) old features to the same inputs' (n, e) new ones. No gradient.

    With errors r = anchor(old) - new, it minimises mean(r W r.T) + rho |matrix|^2. Where the rows
    leave the matrix open, as with n <= d, it is the smallest that fits.

    Args:
      old_features: from the frozen network.
      new_features: from the current one.
      rho: the strength of the penalty.
      solver: static under jit. "sylvester" is the paper's, where W is the inverse covariance of
        the new features. "ridge" is its released code's, where W is the identity.
      where: (n,) mask of the rows to fit.
    """
    if solver not in ("sylvester", "ridge"):
        raise ValueError(f"`solver` must be 'sylvester' or 'ridge', got {solver!r}")
    old = jax.lax.stop_gradient(as_rows("old_features", old_features))
    new = jax.lax.stop_gradient(as_rows("new_features", new_features, rows=len(old)))
    mask = as_mask(where, len(old))
    (old, old_mean), (new, new_mean) = centre_rows(old, mask), centre_rows(new, mask)

    def moment(left: jax.Array, right: jax.Array) -> jax.Array:
        return product(left.T, right) / jnp.maximum(mask.sum(), 1)

    metric = moment(new, new) if solver == "sylvester" else jnp.eye(new.shape[1], dtype=new.dtype)
    matrix = solve_psd_sylvester(moment(old, old), metric, moment(old, new), rho=rho)
    return AffineMap(matrix, new_mean - product(old_mean, matrix))


def update_anchor(anchor: AffineMap, fresh: AffineMap, *, momentum: float = 0.9) -> AffineMap:
    """One step of the moving average: momentum * anchor + (1 - momentum) * fresh."""
    return jax.tree.map(lambda old, new: momentum * old + (1 - momentum) * new, anchor, fresh)
