"""How much of a representation survived. `where` is an (n,) row mask that equals slicing.

>>> x = jax.random.normal(jax.random.key(0), (100, 8))
>>> round(float(linear_cka(x, 2 * x[:, ::-1])), 4)
1.0
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from spma_jax._chart_geometry import ChartMemory, measure
from spma_jax._rows import (
    as_mask,
    as_rows,
    centre_rows,
    clear_rows,
    distances,
    masked_mean,
    product,
    safe_sqrt,
)

__all__ = ["linear_cka", "pairwise_distance_correlation", "support_inclusion"]

_ROWS_PER_BLOCK = 32


def linear_cka(x: ArrayLike, y: ArrayLike, *, where: ArrayLike | None = None) -> jax.Array:
    """Linear centred kernel alignment of (n, d) and (n, e) features; 0 if one is constant."""
    x, y, _ = _standardised(x, y, where)

    def energy(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.sum(jnp.square(product(a.T, b)))

    return energy(x, y) / jnp.maximum(safe_sqrt(energy(x, x)) * safe_sqrt(energy(y, y)), 1e-12)


def pairwise_distance_correlation(
    x: ArrayLike, y: ArrayLike, *, where: ArrayLike | None = None
) -> jax.Array:
    """Pearson correlation of the distances between the rows of (n, d) x and of (n, e) y.

    It is 0 where undefined: fewer than 3 rows, or constant distances. Memory is linear in n.
    """
    x, y, mask = _standardised(x, y, where)
    rows = jnp.arange(len(mask))

    def moments(row: jax.Array) -> tuple[jax.Array, jax.Array]:
        both = jnp.stack([distances(x[row], x), distances(y[row], y)], axis=1)
        centred, mean = centre_rows(both, mask & mask[row] & (rows != row))
        return product(centred.T, centred), mean

    within, means = jax.lax.map(moments, rows, batch_size=_ROWS_PER_BLOCK)
    offsets, _ = centre_rows(means, mask)
    between = (mask.sum() - 1) * product(offsets.T, offsets)
    scatter = within.sum(0) + between
    return scatter[0, 1] / jnp.maximum(safe_sqrt(scatter[0, 0]) * safe_sqrt(scatter[1, 1]), 1e-12)


def support_inclusion(
    features: ArrayLike, memory: ChartMemory, *, where: ArrayLike | None = None
) -> jax.Array:
    """Share of (n, d) features whose best chart score is within the old 95th percentile."""
    rows = as_rows("features", features, columns=memory.means.shape[1])
    mask = as_mask(where, len(rows))
    inside = measure(clear_rows(rows, mask), memory).scores.min(1) <= memory.score_quantiles[1]
    return masked_mean(inside.astype(rows.dtype), mask)


def _standardised(
    x: ArrayLike, y: ArrayLike, where: ArrayLike | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Centres each side and scales it into [-1, 1], so that fourth powers fit in float32."""
    x = as_rows("x", x)
    y = as_rows("y", y, rows=len(x))
    mask = as_mask(where, len(x))

    def standardise(matrix: jax.Array) -> jax.Array:
        centred, _ = centre_rows(matrix, mask)
        largest = jax.lax.stop_gradient(jnp.abs(centred).max())
        return centred / jnp.where(largest == 0, 1, largest)

    return standardise(x), standardise(y), mask
