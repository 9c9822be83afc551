"""The forms in which class covariances are stored, and how each is shrunk and inverted."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from spma_jax._maths.rows import as_float, product

# A (classes, d, d) array, or one of the three classes below.
Covariances = Any


class SharedCovariance(NamedTuple):
    """One covariance for all classes: their pooled scatter about their own means.

    Attributes:
      matrix: (d, d).
    """

    matrix: jax.Array


class DiagonalCovariances(NamedTuple):
    """Each class's variances, with no correlations.

    Attributes:
      variances: (classes, d).
    """

    variances: jax.Array


class LowRankCovariances(NamedTuple):
    """Class k has the covariance `factors[k] @ factors[k].T + diag(variances[k])`.

    Attributes:
      factors: (classes, d, rank) leading principal directions, times the spread along each.
      variances: (classes, d) what those leave of each feature's variance.
    """

    factors: jax.Array
    variances: jax.Array


class Whitening(NamedTuple):
    """Maps a class's offsets to vectors whose length is the Mahalanobis distance.

    The fields that are not None apply in turn.
    """

    scales: jax.Array | None = None  # (d,)
    directions: jax.Array | None = None  # (d, rank), along which the offsets are shortened
    matrix: jax.Array | None = None  # (d, d)

    def __call__(self, offsets: jax.Array) -> jax.Array:
        if self.scales is not None:
            offsets = offsets * self.scales
        if self.directions is not None:
            offsets = offsets - product(product(offsets, self.directions), self.directions.T)
        return offsets if self.matrix is None else product(offsets, self.matrix)


for kind in (SharedCovariance, DiagonalCovariances, LowRankCovariances, Whitening):
    jax.export.register_namedtuple_serialization(kind, serialized_name=f"spma_jax.{kind.__name__}")


def of_class(covariances: Covariances, index: ArrayLike) -> Covariances:
    """Returns one class's covariance, in the same form."""
    if isinstance(covariances, SharedCovariance):
        return covariances
    return jax.tree.map(lambda array: array[index], covariances)


def as_matrix(covariance: Covariances) -> jax.Array:
    """Returns one class's covariance as a (d, d) matrix."""
    match covariance:
        case SharedCovariance(matrix):
            return as_float(matrix)
        case DiagonalCovariances(variances):
            return jnp.diag(as_float(variances))
        case LowRankCovariances(factors, variances):
            return product(factors, factors.T) + jnp.diag(as_float(variances))
    return as_float(covariance)


def in_form_of(like: Covariances, matrix: jax.Array) -> Covariances:
    """Converts a (d, d) matrix to the form of `like`, as nearly as that form allows."""
    match like:
        case SharedCovariance():
            return SharedCovariance(matrix)
        case DiagonalCovariances():
            return DiagonalCovariances(jnp.diagonal(matrix))
        case LowRankCovariances(factors):
            return low_rank(matrix, factors.shape[-1])
    return matrix


def low_rank(matrix: jax.Array, rank: int) -> LowRankCovariances:
    """Returns a low-rank approximation, with no gradient: a singular matrix's is not finite."""
    matrix = jax.lax.stop_gradient(matrix)
    values, vectors = jnp.linalg.eigh(matrix)
    factors = (vectors * jnp.sqrt(jnp.maximum(values, 0)))[:, ::-1][:, :rank]
    rest = jnp.diagonal(matrix) - jnp.square(factors).sum(1)
    return LowRankCovariances(factors, jnp.maximum(rest, 0))


def shrunk_covariance(covariance: ArrayLike, shrinkage: ArrayLike) -> jax.Array:
    """Adds `shrinkage` times the mean variance to each variance of a (d, d) matrix."""
    covariance = as_float(covariance)
    added = _added_variance(jnp.diagonal(covariance), shrinkage)
    return covariance + added * jnp.eye(len(covariance), dtype=covariance.dtype)


def cholesky_factor(matrix: jax.Array, shrinkage: ArrayLike, normalize: bool) -> jax.Array:
    """Returns the Cholesky factor of the shrunk covariance, or if `normalize` its correlations."""
    shrunk = shrunk_covariance(matrix, shrinkage)
    if normalize:
        spreads = jnp.sqrt(jnp.diagonal(shrunk))
        shrunk = shrunk / spreads[:, None] / spreads
    return jnp.linalg.cholesky(shrunk)


def whitening(covariance: Covariances, shrinkage: ArrayLike, normalize: bool) -> Whitening:
    """Returns one class's whitening, under the matrix that `cholesky_factor` factors.

    A diagonal covariance has no correlations, so `normalize` scales it to a determinant of 1.
    """
    if not isinstance(covariance, DiagonalCovariances | LowRankCovariances):
        factor = cholesky_factor(as_matrix(covariance), shrinkage, normalize)
        identity = jnp.eye(len(factor), dtype=factor.dtype)
        return Whitening(matrix=jax.scipy.linalg.solve_triangular(factor, identity, lower=True).T)
    factors, rest = getattr(covariance, "factors", None), as_float(covariance.variances)
    variances = rest if factors is None else rest + jnp.square(factors).sum(1)
    added = _added_variance(variances, shrinkage)
    scales = jax.lax.rsqrt(rest + added)
    if factors is None:
        return Whitening(scales / jnp.exp(jnp.log(scales).mean()) if normalize else scales)
    # After scaling, the matrix is I + U s^2 U.T, whose inverse root is known.
    axes, spreads, _ = jnp.linalg.svd(factors * scales[:, None], full_matrices=False)
    directions = axes * jnp.sqrt(jnp.maximum(1 - jax.lax.rsqrt(1 + jnp.square(spreads)), 0))
    return Whitening(scales * jnp.sqrt(variances + added) if normalize else scales, directions)


def _added_variance(variances: jax.Array, shrinkage: ArrayLike) -> jax.Array:
    """Returns the variance that shrinkage adds: at least a rounding error, or 1 if all are 0."""
    mean, least = variances.mean(), 4 * len(variances) * jnp.finfo(variances.dtype).eps
    return jnp.where(mean == 0, 1, jnp.maximum(shrinkage, least) * mean).astype(variances.dtype)
