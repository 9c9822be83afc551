"""One Gaussian for each class: all that GATF and AdaGauss remember of old data.

>>> labels = jnp.arange(300) % 3
>>> features = 5 * jnp.eye(3)[labels] + jax.random.normal(jax.random.key(0), (300, 3))
>>> classes = fit_gaussians(features, labels, num_classes=4)
>>> class_distances(5 * jnp.eye(3), classes).argmin(1).tolist()
[0, 1, 2]
"""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from spma_jax._rows import (
    as_float,
    as_mask,
    as_rows,
    centre_rows,
    product,
    shrunk_covariance,
    unit_rows,
)

__all__ = [
    "ClassGaussians",
    "class_distances",
    "fit_gaussians",
    "merge_gaussians",
    "push_gaussians",
]


class ClassGaussians(NamedTuple):
    """A pytree. A class with count 0 has not been seen, and is infinitely far from every row."""

    means: jax.Array  # (classes, d)
    covariances: jax.Array  # (classes, d, d), unbiased and never shrunk
    counts: jax.Array  # (classes,)


def fit_gaussians(
    features: ArrayLike, labels: ArrayLike, *, num_classes: int, where: ArrayLike | None = None
) -> ClassGaussians:
    """The mean and covariance of each class's (n, d) features. `num_classes` is static under jit.

    A class of one row has zero covariance. Labels outside 0..num_classes-1 are ignored.
    """
    rows, classes = as_rows("features", features), jnp.asarray(labels)
    chex.assert_shape(classes, (len(rows),), custom_message="`labels` must be (n,)")
    chex.assert_type(classes, int, custom_message="`labels` must be integers")
    chex.assert_scalar_positive(num_classes, custom_message="`num_classes` must be positive")
    mask = as_mask(where, len(rows))
    # One class at a time keeps the memory at that of the features.
    return jax.lax.map(lambda k: _moments(rows, mask & (classes == k)), jnp.arange(num_classes))


def _moments(rows: jax.Array, mask: jax.Array) -> ClassGaussians:
    centred, mean = centre_rows(rows, mask)
    count = mask.sum()
    return ClassGaussians(mean, product(centred.T, centred) / jnp.maximum(count - 1, 1), count)


def merge_gaussians(a: ClassGaussians, b: ClassGaussians) -> ClassGaussians:
    """The Gaussians of both sides' rows together. A class that only one side has is unchanged."""
    chex.assert_trees_all_equal_shapes(a, b, custom_message="`a` and `b` must have equal shapes")
    return jax.vmap(_merge_class)(a, b)


def _merge_class(a: ClassGaussians, b: ClassGaussians) -> ClassGaussians:
    offset, count = as_float(b.means) - a.means, a.counts + b.counts
    share = b.counts.astype(offset.dtype) / jnp.maximum(count, 1)
    within = (a.counts - 1) * as_float(a.covariances) + (b.counts - 1) * as_float(b.covariances)
    between = a.counts * share * jnp.outer(offset, offset)
    both = ClassGaussians(
        a.means + share * offset, (within + between) / jnp.maximum(count - 1, 1), count
    )
    return jax.tree.map(
        lambda *x: jnp.select([b.counts == 0, a.counts == 0], x[:2], x[2]), a, b, both
    )


def push_gaussians(
    key: jax.Array,
    gaussians: ClassGaussians,
    adapter_fn: Callable[[jax.Array], jax.Array],
    *,
    num_samples: int = 10_000,
) -> ClassGaussians:
    """Moves each class through `adapter_fn` by sampling it and refitting. No gradient.

    Args:
      key: a JAX random key.
      gaussians: the classes to move. They keep their counts, and may be singular.
      adapter_fn: maps (n, d) rows to (n, e). Under jit, pass an `AffineMap` or a
        `jax.tree_util.Partial` as an argument, or close over a plain function.
      num_samples: for each class; static under jit.
    """
    if num_samples < 2:
        raise ValueError(f"`num_samples` must be at least 2, got {num_samples}")
    means, covariances = as_float(gaussians.means), as_float(gaussians.covariances)

    def push(key: jax.Array, mean: jax.Array, covariance: jax.Array) -> ClassGaussians:
        # Unlike a Cholesky factor, the symmetric root exists for a singular covariance.
        values, vectors = jnp.linalg.eigh(covariance)
        root = product(vectors * jnp.sqrt(jnp.maximum(values, 0)), vectors.T)
        noise = jax.random.normal(key, (num_samples, len(mean)), mean.dtype)
        with jax.default_matmul_precision("highest"):
            moved = adapter_fn(mean + product(noise, root))
        moved = as_rows("adapter_fn's result", moved, rows=num_samples)
        return _moments(moved, jnp.ones(num_samples, bool))

    def push_if_seen(item: tuple[jax.Array, ...]) -> ClassGaussians:
        count, *arguments = item
        blank = optax.tree.zeros_like(jax.eval_shape(push, *arguments))
        return jax.lax.cond(count > 0, push, lambda *_: blank, *arguments)

    items = (gaussians.counts, jax.random.split(key, len(means)), means, covariances)
    pushed = jax.lax.map(push_if_seen, jax.lax.stop_gradient(items))
    return jax.lax.stop_gradient(pushed)._replace(counts=gaussians.counts)


def class_distances(
    features: ArrayLike,
    gaussians: ClassGaussians,
    *,
    shrinkage: float = 3.0,
    normalize: bool = True,
) -> jax.Array:
    """Squared Mahalanobis distances of (n, d) features to each class, shaped (n, classes).

    Args:
      features: the rows to classify, by the smallest distance.
      gaussians: the classes, which get no gradient. One with no spread at all is taken to have
        the identity as its covariance.
      shrinkage: adds so many times the mean variance to each variance. A rounding error's worth
        is always added, so that a singular covariance gives finite distances.
      normalize: compares unit vectors, under the correlation matrix. Static under jit.
    """
    rows = as_rows("features", features, columns=gaussians.means.shape[1])
    means, covariances = (jax.lax.stop_gradient(jnp.asarray(x, rows.dtype)) for x in gaussians[:2])
    shrunk = shrunk_covariance(covariances, shrinkage)
    if normalize:
        spreads = jnp.sqrt(jnp.diagonal(shrunk, axis1=1, axis2=2))
        shrunk = shrunk / spreads[:, :, None] / spreads[:, None, :]
        rows, means = unit_rows(rows), unit_rows(means)
    offsets = rows.T - means[:, :, None]
    whitened = jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(shrunk), offsets, lower=True)
    return jnp.where(gaussians.counts > 0, jnp.square(whitened).sum(1).T, jnp.inf)
