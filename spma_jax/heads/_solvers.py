"""Solves the nearest mean, linear discriminant analysis, ridge regression and FeCAM from sums."""

import numpy as np
from jax.typing import ArrayLike

from spma_jax._maths.linear_algebra import (
    Array,
    gram,
    inverse_factor,
    map_classes,
    namespace,
    product,
    solve_with_penalty,
)
from spma_jax._maths.rows import known_values
from spma_jax._maths.sharding import on_any_mesh
from spma_jax.heads._solved import Cosine, Linear, Whitened
from spma_jax.heads._sums import Deviations, Sums

_LEAST_SHRINKAGE = 1e-4
_CENTRE_STEP = 16  # standard deviations
# Times an example's mean squared distance from its class's mean.
_PENALTY_SHARES = 0.15, 1.2, 4.0, 16.0


def solve_ncm(sums: Sums) -> Cosine:
    """Returns the head that picks the class whose mean has the smallest angle with an example.

    References:
      SimpleCIL (Zhou et al., 2024).
    """
    return Cosine(sums.means, sums.counts > 0)


@on_any_mesh
def solve_lda(sums: Sums, *, shrinkage: ArrayLike = 0.0, balanced: bool = True) -> Linear:
    """Returns linear discriminant analysis, in which all classes count as equally likely.

    Args:
      sums: with a scatter.
      shrinkage: the identity's share of the covariance. 0 estimates the best.
      balanced: keeps a small class from taking the others' examples. Static under `jit`.

    References:
      Hayes and Kanan (2020), with the exact covariance in place of their running estimate.
    """
    xp, means, counts = namespace(sums, shrinkage), sums.means, sums.counts
    seen, dim = counts > 0, means.shape[1]
    covariance = xp.asarray(sums.shared_scatter(), means.dtype) / _or_one(counts.sum())
    freedom = xp.maximum(counts - 1, 0).sum()
    covariance = covariance * (freedom > 0)  # What `remove` has left of it is then only rounding.
    share = xp.where(xp.asarray(shrinkage) > 0, shrinkage, oracle_shrinkage(covariance, freedom))
    typical = xp.maximum(covariance.diagonal().mean(), 0)
    identity = xp.eye(dim, dtype=means.dtype)
    precision = solve_with_penalty((1 - share) * covariance, share * _or_one(typical), identity)[0]
    # Scores about the centre of the classes stay accurate in float32 far from the origin.
    centre = means.sum(0) / _or_one(seen.sum())
    if balanced:  # The exact centre would give away a class that is removed.
        spread = xp.sqrt(xp.where(typical > 0, typical, _or_one(means.var())))
        step = 2 ** xp.ceil(xp.log2(_CENTRE_STEP * spread))
        centre = xp.round(centre / step) * step
    weights = product(means - centre, precision)
    biases = -0.5 * xp.sum(weights * (means + centre), axis=1)
    # The mean of few examples is noisy, and so lies further from every example. Undoing all of that
    # is right on average, but lets the luckiest small class take the others' examples.
    noise = _held_out_distance(covariance, precision, share, counts.sum(), freedom)
    biases += (0.25 if balanced else 0.5) * noise / xp.maximum(counts, 1)
    return Linear(weights, biases, seen)


def oracle_shrinkage(covariance: Array, freedom: Array) -> Array:
    """Returns the OAS estimate (Chen et al., 2010), from the covariance and its row count."""
    xp = namespace(covariance, freedom)
    squares, trace = xp.square(covariance).sum(), covariance.trace()
    spread = (freedom + 1) * (squares - trace**2 / len(covariance))
    estimate = xp.clip((squares + trace**2) / _or_one(spread), _LEAST_SHRINKAGE, 1)
    return xp.where(spread > 0, estimate, 1.0)


def _held_out_distance(
    covariance: Array, precision: Array, share: Array, count: Array, freedom: Array
) -> Array:
    """Returns a new row's expected squared distance from its true mean, by leaving one out."""
    xp = namespace(precision)
    in_sample, freedom = xp.sum(precision * covariance), xp.maximum(freedom, 1)
    leverage = xp.minimum((1 - share) * in_sample / freedom, 1)
    # The shrunk covariance itself would give d.
    return xp.minimum(in_sample * count / freedom / xp.maximum(1 - leverage, 1e-12), len(precision))


@on_any_mesh
def solve_ridge(sums: Sums, *, penalty: ArrayLike = 0.0, balanced: bool = True) -> Linear:
    """Returns ridge regression onto one-hot labels, with no intercept.

    Args:
      sums: with a scatter.
      penalty: added to the Gram matrix's diagonal. 0 starts from 0.15 of an example's mean squared
        distance from its class's mean, and goes on to 1.2, 4 and 16 times that distance while the
        marginal likelihood grows. It is never so low as to drown in float32's rounding.
      balanced: gives every class the same weight, whatever its size. Static under `jit`.

    References:
      RanPAC (McDonnell et al., 2023), which is not balanced.
    """
    xp, counts, means = namespace(sums, penalty), sums.counts, sums.means
    # The examples' squares are the scatter, plus those of each mean at its class's weight.
    roots = targets = xp.sqrt(counts)
    if balanced:
        roots = xp.sqrt(counts.sum() / _or_one((counts > 0).sum())) * (counts > 0)
        # The fit takes a small class's noise for its own, and so scores its other examples low.
        targets = roots * (1 + 1 / xp.maximum(counts, 1))
    rows = roots[:, None] * means
    if isinstance(sums.scatter, Deviations):  # The dual form has an equation for each row.
        within, rows = xp.square(sums.scatter.rows).sum(), xp.concat([sums.scatter.rows, rows])
        matrix = gram(rows.T)
        sides = xp.eye(len(rows), len(counts), len(counts) - len(rows), rows.dtype) * targets
    else:
        within = (scatter := sums.shared_scatter()).trace()
        matrix, sides = gram(rows.astype(scatter.dtype)), rows.T * targets
        matrix += scatter
    is_dual, count = isinstance(sums.scatter, Deviations), _or_one(counts.sum())
    least = least_penalty(matrix)

    def fitted(penalty: Array) -> tuple[Array, Array]:
        """Returns the solution, and minus the log of its marginal likelihood, up to a scale."""
        solved, log_determinant = solve_with_penalty(
            matrix, penalty := xp.maximum(penalty, least), sides
        )
        explained = xp.sum(solved * sides)
        residual = penalty * explained if is_dual else xp.square(targets).sum() - explained
        complexity = log_determinant - len(matrix) * xp.log(penalty)
        return solved, xp.log(xp.maximum(residual, 1e-30)) + complexity / count

    # Each mean counts as one more deviation, so that classes of one example have a spread.
    spread, is_rising = (within + xp.square(means).sum()) / count, penalty == 0
    solved, cost = fitted(xp.where(is_rising, _PENALTY_SHARES[0] * spread, penalty))
    for share in _PENALTY_SHARES[1:]:
        if (known := known_values(is_rising)) is not None and not known:
            break
        other, other_cost = fitted(share * spread)
        is_rising &= other_cost < cost
        solved, cost = xp.where(is_rising, other, solved), other_cost
    weights = product(solved.T, rows) if is_dual else solved.T
    return Linear(weights, xp.zeros_like(counts), counts > 0)


def least_penalty(matrix: Array) -> Array:
    """Returns the penalty below which the rounding of a stored Gram matrix would outweigh it."""
    xp = namespace(matrix)
    size = xp.linalg.norm(matrix)
    return _or_one(np.finfo(np.float32).eps * xp.where(xp.isfinite(size), size, matrix.trace()))


@on_any_mesh
def solve_fecam(sums: Sums, *, balanced: bool = True) -> Whitened:
    """Returns FeCAM in the form for a pretrained ViT, which adds and scores rows of length 1.

    Args:
      sums: that began with scatter="each".
      balanced: measures each class as if it had d more rows of the pooled covariance, since a few
        rows span few directions. Static under `jit`.

    References:
      Goswami et al. (2023), which is not balanced.
    """
    scatter: Array = sums.scatter
    if getattr(scatter, "ndim", 0) != 3:
        raise ValueError('FeCAM needs sums that began with scatter="each"')
    xp, dim = namespace(sums), len(sums.origin)
    borrowed = dim * sums.shared_scatter() / _or_one(sums.counts.sum())
    has_spread = xp.maximum(sums.counts - 1, 0).sum() > 0

    def whitening(count: Array, own: Array) -> Array:
        if not balanced:
            return _whitening(own * (count > 1))
        # The noise of its mean adds to every distance, and `solve_lda` too allows for half of that.
        return _whitening((own + borrowed) * has_spread) * (1 + 1 / count) ** -0.25

    return Whitened(sums.means, map_classes(whitening, sums.counts, scatter), sums.counts > 0)


def _whitening(covariance: Array) -> Array:
    """Returns the map that whitens under the shrunk covariance's correlation matrix."""
    xp = namespace(covariance)
    shrunk = covariance + _or_one(covariance.diagonal().mean()) * xp.eye(len(covariance))
    spreads = xp.sqrt(shrunk.diagonal())
    return inverse_factor(shrunk / xp.outer(spreads, spreads)).T


def _or_one(value: Array) -> Array:
    return namespace(value).where(value > 0, value, 1)
