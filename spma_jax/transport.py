"""GATF's analytic anchor: the affine map from an old feature space to a new one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from spma_jax._maths.rows import as_float, as_rows, centre_rows, masked_rows, product, teacher_rows
from spma_jax._maths.sharding import (
    by_row_on_any_mesh,
    elementwise_on_any_mesh,
    on_any_mesh,
    whole_batch,
)

__all__ = ["AffineMap", "fit_anchor", "solve_psd_sylvester", "update_anchor"]

# How far eigh can move an eigenvalue, in units of the largest one's rounding error. A TPU's is a
# Jacobi method, which moves them by up to 25 at its largest size, d = 256.
_EIGENVALUE_NOISE, _TPU_EIGENVALUE_NOISE = 4, 64


class AffineMap(NamedTuple):
    """Maps (..., d) rows z to `z @ matrix + bias` when it is called. A pytree.

    Attributes:
      matrix: (d, e).
      bias: (e,).

    Examples:
      >>> AffineMap(2 * jnp.eye(2), jnp.ones(2))(jnp.array([[1.0, 2]])).tolist()
      [[3.0, 5.0]]
    """

    matrix: jax.Array
    bias: jax.Array

    def __call__(self, features: ArrayLike) -> jax.Array:
        return _mapped(features, self)


jax.export.register_namedtuple_serialization(AffineMap, serialized_name="spma_jax.AffineMap")


@by_row_on_any_mesh
def _mapped(features: ArrayLike, affine: AffineMap) -> jax.Array:
    rows = as_float(features)
    matrix, bias = (jnp.asarray(field, rows.dtype) for field in affine)
    return product(rows, matrix) + bias


@on_any_mesh
def solve_psd_sylvester(a: ArrayLike, b: ArrayLike, c: ArrayLike, *, rho: float) -> jax.Array:
    """Solves a Sylvester equation whose two matrices are symmetric and positive semi-definite.

        a @ x + rho x @ b = c

    Its gradient is the equation's own, and does not pass through any eigenvectors.

    Args:
      a: (d, d).
      b: (e, e).
      c: (d, e).
      rho: at least 0.

    Returns:
      x, shaped (d, e). Where the equation is singular to working precision, it is the smallest
      least-squares solution.

    Examples:
      >>> solve_psd_sylvester(3 * jnp.eye(2), 2 * jnp.eye(1), jnp.ones((2, 1)), rho=0.5).tolist()
      [[0.25], [0.25]]

    References:
      GATF's spectral solution for its analytic geometric anchor, transposed to act on rows.
    """
    c = as_rows("c", c, leading=jnp.shape(as_float(c))[:1])
    a = as_rows("a", a, leading=c.shape[:1], columns=c.shape[0])
    b = as_rows("b", b, leading=c.shape[1:], columns=c.shape[1])
    dtype = jnp.result_type(a, b, c)
    a, b, c = a.astype(dtype), jnp.asarray(rho, dtype) * b, c.astype(dtype)
    (a_values, v), (b_values, u) = (jnp.linalg.eigh(jax.lax.stop_gradient(m)) for m in (a, b))
    denominators = a_values[:, None] + b_values
    singular = _are_zero(denominators)

    def solve(_: object, right_side: jax.Array) -> jax.Array:
        spectral = product(product(v.T, right_side), u) / jnp.where(singular, jnp.inf, denominators)
        return product(product(v, spectral), u.T)

    return jax.lax.custom_linear_solve(
        lambda x: product(a, x) + product(x, b), c, solve, symmetric=True
    )


def _are_zero(eigenvalues: jax.Array) -> jax.Array:
    """Returns a mask of the eigenvalues that rounding alone could have made."""
    noise = jax.lax.platform_dependent(
        tpu=lambda: _TPU_EIGENVALUE_NOISE, default=lambda: _EIGENVALUE_NOISE
    )
    return eigenvalues <= noise * jnp.finfo(eigenvalues.dtype).eps * eigenvalues.max()


@on_any_mesh
def fit_anchor(
    old_features: ArrayLike,
    new_features: ArrayLike,
    *,
    rho: float = 0.01,
    solver: str = "sylvester",
    where: ArrayLike | None = None,
    axis_name: str | None = None,
) -> AffineMap:
    """Fits the affine map from old features to the same inputs' new ones. It passes no gradient.

    With the errors r = anchor(old) - new, it minimises

        mean(r W r.T) + rho |matrix|^2.

    Between spaces of one width, directions in which the rows do not vary are left as they are. With
    n <= d, it fits the drift new - old in that way, so the penalty pulls towards the identity.

    Args:
      old_features: (..., n, d), from the frozen network.
      new_features: (..., n, e), from the current one.
      rho: the strength of the penalty.
      solver: static under `jit`. "sylvester" is the paper's, where W is the inverse covariance of
        the new features. "ridge" is its released code's, where W is the identity.
      where: (..., n) mask of the rows to fit.
      axis_name: of the `pmap` or `shard_map` whose devices share the rows.

    Returns:
      The map. Between spaces of two widths, it is the smallest that fits.

    Examples:
      >>> old = jax.random.normal(jax.random.key(0), (50, 4))
      >>> anchor = fit_anchor(old, 2 * old + 1, rho=0.0)
      >>> bool(jnp.allclose(anchor(old), 2 * old + 1, atol=1e-4))
      True

    References:
      GATF's analytic geometric anchor: P S_old + rho S_new P = C.T, for P acting on columns.
    """
    if solver not in ("sylvester", "ridge"):
        raise ValueError(f"`solver` must be 'sylvester' or 'ridge', got {solver!r}")
    old, mask = masked_rows("old_features", old_features, where)
    new = teacher_rows("new_features", new_features, mask)
    mask, old, new = whole_batch(axis_name, mask, jax.lax.stop_gradient(old), new)
    (old, old_mean), (new, new_mean) = centre_rows(old, mask), centre_rows(new, mask)

    def moment(left: jax.Array, right: jax.Array) -> jax.Array:
        return product(left.T, right) / jnp.maximum(mask.sum(), 1)

    covariance, identity = moment(old, old), jnp.eye(new.shape[1], dtype=new.dtype)

    def solve(target: jax.Array) -> jax.Array:
        metric = moment(target, target) if solver == "sylvester" else identity
        return solve_psd_sylvester(covariance, metric, moment(old, target), rho=rho)

    if old.shape == new.shape:
        # The smallest map would flatten other inputs in the directions that these rows lack.
        has_few_rows = mask.sum() <= old.shape[1]
        matrix = solve(jnp.where(has_few_rows, new - old, new))
        variances, directions = jnp.linalg.eigh(covariance)
        unseen = jnp.where(_are_zero(variances), directions, 0)
        restored = product(unseen, product(unseen.T, identity - matrix))
        matrix += jnp.where(has_few_rows, identity, restored)
    else:
        matrix = solve(new)
    return AffineMap(matrix, new_mean - product(old_mean, matrix))


@elementwise_on_any_mesh
def update_anchor(anchor: AffineMap, fresh: AffineMap, *, momentum: float = 0.9) -> AffineMap:
    """Takes one step of the anchor's moving average.

        momentum anchor + (1 - momentum) fresh

    Args:
      anchor: the average so far, with a (d, e) matrix.
      fresh: what `fit_anchor` has just given, of the same shape.
      momentum: from 0, which keeps only `fresh`, to 1.

    Returns:
      The new average.

    Examples:
      >>> anchor, fresh = AffineMap(jnp.eye(1), jnp.zeros(1)), AffineMap(jnp.eye(1), jnp.ones(1))
      >>> update_anchor(anchor, fresh, momentum=0.75).bias.tolist()
      [0.25]

    References:
      GATF's smoothing of the anchor: P <- m P + (1 - m) P_fresh.
    """
    return jax.tree.map(lambda old, new: momentum * old + (1 - momentum) * new, anchor, fresh)
