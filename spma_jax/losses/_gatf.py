"""The losses of GATF and AdaGauss, which keep old features recoverable from new ones."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from spma_jax._rows import (
    all_rows,
    as_mask,
    as_rows,
    centre_rows,
    masked_mean,
    paired_rows,
    product,
    unit_rows,
)
from spma_jax.transport import AffineMap

_JITTER = 1e-6


def anti_collapse_loss(
    features: ArrayLike,
    *,
    beta: float = 1.0,
    where: ArrayLike | None = None,
    axis_name: str | None = None,
) -> jax.Array:
    """Rewards (n, d) features for keeping a spread of `beta` in every direction (AdaGauss).

    It is -mean(min(G_ii, beta)), with G the Cholesky factor of the batch covariance + 1e-6 I.
    It stays finite for any batch, but only one of more than d rows can fill every direction.
    """
    rows = as_rows("features", features)
    mask = all_rows(as_mask(where, len(rows)), axis_name)
    centred, _ = centre_rows(all_rows(rows, axis_name), mask)
    scaled = centred / jnp.sqrt(jnp.maximum(mask.sum(dtype=rows.dtype) - 1, 1))
    # The R of these rows is G.T up to signs. Forming the covariance would round the jitter away
    # in float32, and Cholesky would then return NaN for a singular batch.
    stacked = jnp.concatenate([scaled, _JITTER**0.5 * jnp.eye(rows.shape[1], dtype=rows.dtype)])
    spreads = jnp.abs(jnp.diagonal(jnp.linalg.qr(stacked).R))
    return -jnp.mean(jnp.minimum(spreads, beta))


def cosine_gram_loss(
    features: ArrayLike,
    reference: ArrayLike,
    *,
    where: ArrayLike | None = None,
    axis_name: str | None = None,
) -> jax.Array:
    """Mean squared difference between the cosine similarities of two (n, d) batches' rows."""
    rows, target, mask = paired_rows(
        "features", features, reference, where, axis_name, teacher_name="reference"
    )
    rows, target = unit_rows(rows), unit_rows(target)
    difference = product(rows, rows.T) - product(target, target.T)
    return masked_mean(jnp.square(difference), mask & mask[:, None])


def residual_calibration_loss(
    residual: ArrayLike,
    old_features: ArrayLike,
    new_features: ArrayLike,
    anchor: AffineMap,
    *,
    where: ArrayLike | None = None,
) -> jax.Array:
    """Mean squared error of `residual` = g(old_features) against the drift that `anchor` misses.

    All three arrays are (n, d), and only `residual` gets a gradient.
    """
    rows, width = as_rows("residual", residual).shape
    old = as_rows("old_features", old_features, rows=rows, columns=len(anchor.matrix))
    new = as_rows("new_features", new_features, rows=rows, columns=width)
    return _mean_squared_error("residual", residual, "anchor", new - anchor(old), where)


def manifold_anchoring_loss(
    reconstruction: ArrayLike, old_features: ArrayLike, *, where: ArrayLike | None = None
) -> jax.Array:
    """Mean squared error of `reconstruction` = D(new_features) against the (n, d) old features."""
    return _mean_squared_error(
        "reconstruction", reconstruction, "old_features", old_features, where
    )


def _mean_squared_error(
    name: str, values: ArrayLike, target_name: str, target: ArrayLike, where: ArrayLike | None
) -> jax.Array:
    rows, target, mask = paired_rows(
        name, values, target, where, same_width=True, teacher_name=target_name
    )
    return masked_mean(jnp.square(rows - target).mean(1), mask)
