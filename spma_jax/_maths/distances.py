"""Euclidean distances that stay accurate for close rows, and for rows far from the origin."""

import jax
import jax.numpy as jnp

from spma_jax._maths import blocks
from spma_jax._maths.rows import centre_rows, clear_rows, product, safe_sqrt

# |a|^2 + |b|^2 - 2ab loses eight bits where it is this share of |a|^2 + |b|^2.
_CANCELLED = 2.0**-8
_CLOSE = 16 * _CANCELLED
_REPAIR_ROUNDS = 2


def distances(points: jax.Array, others: jax.Array) -> jax.Array:
    """Returns the (..., m) distances from (..., d) points to (m, d) others, by differences."""
    return safe_sqrt(_by_differences(points, others))


def distinct_pairs(mask: jax.Array) -> jax.Array:
    """Returns the (..., n, n) mask of the pairs of two different kept rows."""
    return mask[..., None] & mask[..., None, :] & ~jnp.eye(mask.shape[-1], dtype=bool)


def pairwise_distances(rows: jax.Array, mask: jax.Array) -> jax.Array:
    """Returns the (..., n, n) distances between (..., n, d) rows, or 0 outside `distinct_pairs`."""
    if rows.size * rows.shape[-2] <= blocks.BLOCK_VALUES:
        squared = _by_differences(rows, rows[..., None, :, :])
    else:
        squared = _squared_distances_of_many(rows, mask)
    return safe_sqrt(jnp.where(distinct_pairs(mask), squared, 0))


def _by_differences(points: jax.Array, others: jax.Array) -> jax.Array:
    return jnp.sum(jnp.square(points[..., None, :] - others), axis=-1)


@jax.jit
def _squared_distances_of_many(rows: jax.Array, mask: jax.Array) -> jax.Array:
    """Returns the squared distances by a matrix product, which needs no (n, n, d) array."""
    # Each column's value nearest its mean. From the mean itself, equal distances between
    # quantised rows would round apart, and so change which rows are neighbours.
    from_mean = jnp.where(mask[..., None], jnp.abs(centre_rows(rows, mask)[0]), jnp.inf)
    origin = jnp.take_along_axis(rows, from_mean.argmin(-2, keepdims=True), axis=-2)
    squared, sizes = _by_products(clear_rows(rows - jax.lax.stop_gradient(origin), mask))
    pairs = distinct_pairs(mask)
    cancelled, close = (pairs & (squared < share * sizes) for share in (_CANCELLED, _CLOSE))
    return _repaired(rows, squared, cancelled, close, _REPAIR_ROUNDS)


def _repaired(
    rows: jax.Array, squared: jax.Array, cancelled: jax.Array, close: jax.Array, rounds: int
) -> jax.Array:
    """Computes the `cancelled` entries again, from an origin among the rows that are `close`.

    That settles duplicates and tight clusters. What is left after `rounds` of it, as on a
    densely sampled curve, is done by explicit differences, which take far longer.
    """

    def from_nearby_origins(rows: jax.Array, squared: jax.Array) -> jax.Array:
        leaders = jnp.argmax(close | jnp.eye(rows.shape[-2], dtype=bool), axis=-1)[..., None]
        origins = jnp.take_along_axis(jax.lax.stop_gradient(rows), leaders, axis=-2)
        local, sizes = _by_products(rows - origins)
        settled = cancelled & (leaders == leaders.mT) & (local >= _CANCELLED * sizes)
        left = cancelled & ~settled
        return _repaired(rows, jnp.where(settled, local, squared), left, left, rounds - 1)

    def from_differences(rows: jax.Array, _: jax.Array) -> jax.Array:
        by_row = blocks.map_in_blocks(
            lambda index: _by_differences(rows[..., index, :], rows), rows.shape[-2], rows.size
        )
        return jnp.moveaxis(by_row, 0, -2)

    repair = jax.checkpoint(from_nearby_origins if rounds else from_differences)
    return jax.lax.cond(cancelled.any(), repair, lambda _, squared: squared, rows, squared)


def _by_products(offsets: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns |a - b|^2 for each pair of rows, and the |a|^2 + |b|^2 that it was computed from."""
    lengths = jnp.sum(jnp.square(offsets), axis=-1, keepdims=True)
    sizes = lengths + lengths.mT
    return sizes - 2 * gram(offsets), sizes


@jax.custom_jvp
def gram(rows: jax.Array) -> jax.Array:
    """Returns all inner products of (..., n, d) rows. Its gradient takes one product, not two."""
    return product(rows, rows.mT)


@gram.defjvp
def _gram_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    half = product(tangents[0], primals[0].mT)
    return gram(primals[0]), half + half.mT
