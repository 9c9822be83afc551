"""The losses of GATF and AdaGauss, which keep old features recoverable from new ones."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from spma_jax._maths.rows import centre_rows, masked_mean, masked_rows, product, teacher_rows
from spma_jax._maths.sharding import on_any_mesh, whole_batch
from spma_jax.transport import AffineMap

_JITTER = 1e-6


@on_any_mesh
def anti_collapse_loss(
    features: ArrayLike,
    *,
    beta: float = 1.0,
    where: ArrayLike | None = None,
    axis_name: str | None = None,
) -> jax.Array:
    """Rewards a batch of features for keeping a spread in every direction.

        -mean over i of min(G_ii, beta)

    where G is the Cholesky factor of the covariance of all rows, plus 1e-6 I. It stays finite for
    any batch, but only one of more than d rows can fill every direction.

    Args:
      features: (..., n, d).
      beta: the spread beyond which there is no reward.
      where: (..., n) mask of the rows to use.
      axis_name: of the `pmap` or `shard_map` whose devices share the batch.

    Returns:
      A scalar from -beta to 0.

    Examples:
      >>> on_a_line = jnp.array([[0.0, 0], [2, 0], [4, 0]])
      >>> round(float(anti_collapse_loss(on_a_line)), 2)
      -0.5

    References:
      AdaGauss's anti-collapse loss, which is L_ac in GATF's L_CE + lambda L_top + L_ac.
    """
    rows, mask = masked_rows("features", features, where)
    mask, rows = whole_batch(axis_name, mask, rows)
    centred, _ = centre_rows(rows, mask)
    scaled = centred / jnp.sqrt(jnp.maximum(mask.sum(dtype=rows.dtype) - 1, 1))
    # The R of these rows is G.T up to signs. Forming the covariance would round the jitter away
    # in float32, and one plain Cholesky factor would then be NaN for a singular batch.
    stacked = jnp.concatenate([scaled, _JITTER**0.5 * jnp.eye(rows.shape[1], dtype=rows.dtype)])
    return -jnp.mean(jnp.minimum(_diagonal_of_r(stacked), beta))


@on_any_mesh
def residual_calibration_loss(
    residual: ArrayLike,
    old_features: ArrayLike,
    new_features: ArrayLike,
    anchor: AffineMap,
    *,
    where: ArrayLike | None = None,
    axis_name: str | None = None,
) -> jax.Array:
    """Trains a small network g to predict the drift of the features that the anchor misses.

        mean((g(z_old) - (z_new - anchor(z_old)))^2)

    over the rows and the columns. Only `residual` gets a gradient.

    Args:
      residual: (..., n, e), which is g(old_features).
      old_features: (..., n, d) from the frozen network.
      new_features: (..., n, e) of the same inputs, from the current one.
      anchor: from `transport.fit_anchor`.
      where: (..., n) mask of the rows to use.
      axis_name: of the `pmap` or `shard_map` whose devices share the batch.

    Returns:
      A scalar.

    Examples:
      >>> old, anchor = jnp.ones((3, 2)), AffineMap(jnp.eye(2), jnp.zeros(2))
      >>> float(residual_calibration_loss(jnp.zeros((3, 2)), old, old + 2, anchor))
      4.0

    References:
      GATF's forward residual calibration, the first term of L_top.
    """
    rows, mask = masked_rows("residual", residual, where)
    old = teacher_rows("old_features", old_features, mask, len(anchor.matrix))
    new = teacher_rows("new_features", new_features, mask, rows.shape[-1])
    missed = teacher_rows("anchor", new - anchor(old), mask, rows.shape[-1])
    return masked_mean(jnp.square(rows - missed).mean(-1), mask, axis_name)


@on_any_mesh
def manifold_anchoring_loss(
    reconstruction: ArrayLike,
    old_features: ArrayLike,
    *,
    where: ArrayLike | None = None,
    axis_name: str | None = None,
) -> jax.Array:
    """Keeps the old features recoverable from the new ones, by a small network D.

        mean((D(z_new) - z_old)^2)

    over the rows and the columns. Its gradient trains D, and through D the backbone.

    Args:
      reconstruction: (..., n, d), which is D(new features).
      old_features: (..., n, d) of the same inputs, from the frozen network. They get no gradient.
      where: (..., n) mask of the rows to use.
      axis_name: of the `pmap` or `shard_map` whose devices share the batch.

    Returns:
      A scalar.

    Examples:
      >>> float(manifold_anchoring_loss(jnp.array([[1.0, 3]]), jnp.array([[1.0, 1]])))
      2.0

    References:
      GATF's backward manifold anchoring, the second term of L_top.
    """
    rows, mask = masked_rows("reconstruction", reconstruction, where)
    old = teacher_rows("old_features", old_features, mask, rows.shape[-1])
    return masked_mean(jnp.square(rows - old).mean(-1), mask, axis_name)


def _diagonal_of_r(matrix: jax.Array) -> jax.Array:
    """Returns |diag(R)| of a QR, by shifted CholeskyQR3 (Fukaya et al., 2020).

    Householder's QR takes the columns one by one, and a GPU's whole step would wait for it.
    """
    shift = 4 * matrix.shape[1] * jnp.finfo(matrix.dtype).eps  # above a Gram matrix's rounding

    def triangle(matrix: jax.Array) -> jax.Array:
        gram = product(matrix.T, matrix)
        shrunk = (1 - shift) * gram + shift * jnp.diag(gram.diagonal())
        return jnp.linalg.cholesky(shrunk, upper=True)

    # Dividing by any fixed triangle only scales diag(R), and leaves the columns more orthogonal.
    scales = jax.lax.stop_gradient(jnp.abs(matrix).max(0))
    matrix /= scales
    for _ in range(2):
        factor = triangle(jax.lax.stop_gradient(matrix))
        matrix, scales = jax.lax.linalg.triangular_solve(factor, matrix), scales * factor.diagonal()
    return scales * triangle(matrix).diagonal()
