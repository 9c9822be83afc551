"""One Gaussian for each class: all that GATF and AdaGauss remember of old data."""

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from spma_jax._maths import covariances as forms
from spma_jax._maths import moments
from spma_jax._maths.blocks import map_in_blocks
from spma_jax._maths.covariances import DiagonalCovariances, LowRankCovariances, SharedCovariance
from spma_jax._maths.moments import ClassGaussians
from spma_jax._maths.rows import as_float, as_labels, as_mask, as_rows, known_labels, unit_rows
from spma_jax._maths.sharding import by_row_on_any_mesh, on_any_mesh, replicated, whole_batch
from spma_jax.transport import AffineMap

__all__ = ["ClassGaussians", "DiagonalCovariances", "LowRankCovariances", "SharedCovariance"]
__all__ += ["class_distances", "fit_gaussians", "merge_gaussians", "push_gaussians"]
__all__ += ["FactoredGaussians", "factor_gaussians"]

_FORMS = ("full", "shared", "diagonal", "low_rank")


@on_any_mesh
def fit_gaussians(
    features: ArrayLike,
    labels: ArrayLike,
    *,
    num_classes: int,
    covariance: str = "full",
    rank: int = 16,
    where: ArrayLike | None = None,
    axis_name: str | None = None,
) -> ClassGaussians:
    """Fits a mean and a covariance to the features of each class.

        mean = sum(z) / m,    S = sum((z - mean).T (z - mean)) / (m - 1)

    over the class's m rows. A class of one row has zero covariance.

    Args:
      features: (..., n, d).
      labels: (..., n) class of each row, from 0.
      num_classes: static under `jit`. A class with no rows gets the count 0.
      covariance: static under `jit`. "full" stores d^2 numbers for each class, "shared" one
        matrix for all, "diagonal" d for each, and "low_rank" d (rank + 1) for each. Low-rank
        covariances pass no gradient, and cost an eigendecomposition for each class.
      rank: of a low-rank covariance, and at most d. Static under `jit`.
      where: (..., n) mask of the rows to fit.
      axis_name: of the `pmap` or `shard_map` whose devices share the rows.

    Returns:
      The Gaussians of all `num_classes` classes.

    Raises:
      ValueError: if a kept row's label is `num_classes` or more. Where that is traced and so
        cannot be known, the row is left out. A negative label leaves it out with a warning.

    Examples:
      >>> features, labels = jnp.array([[0.0], [2], [9]]), jnp.array([0, 0, 1])
      >>> classes = fit_gaussians(features, labels, num_classes=2)
      >>> classes.means.tolist(), classes.covariances.tolist()
      ([[1.0], [9.0]], [[[2.0]], [[0.0]]])

    References:
      The class memory of AdaGauss and GATF, which is the "full" form.
    """
    rows = as_rows("features", features)
    classes = as_labels("labels", labels, rows.shape[:-1])
    chex.assert_scalar_positive(num_classes, custom_message="`num_classes` must be positive")
    chex.assert_scalar_positive(rank, custom_message="`rank` must be positive")
    if covariance not in _FORMS:
        raise ValueError(f"`covariance` must be one of {', '.join(_FORMS)}, got {covariance!r}")
    mask = as_mask(where, classes.shape) & (classes >= 0) & (classes < num_classes)
    known, advice = known_labels(labels, where), "Leave rows out by `where=`."
    if known.max(initial=0) >= num_classes:
        raise ValueError(f"`labels` holds {known[-1]}, but num_classes={num_classes}. {advice}")
    if known.min(initial=0) < 0:
        warnings.warn(f"rows with the label {known[0]} are ignored. {advice}", stacklevel=3)
    mask, rows, classes = whole_batch(axis_name, mask, rows, classes)
    return moments.fit(rows, jnp.where(mask, classes, num_classes), num_classes, covariance, rank)


def merge_gaussians(
    a: ClassGaussians, b: ClassGaussians, *, num_classes: int | None = None
) -> ClassGaussians:
    """Returns the Gaussians of both sides' rows together, which is how new classes join old ones.

        mean = (m_a mean_a + m_b mean_b) / m,    with m = m_a + m_b and e = mean_b - mean_a
        S = ((m_a - 1) S_a + (m_b - 1) S_b + e.T e m_a m_b / m) / (m - 1)

    Args:
      a: Gaussians in any form.
      b: Gaussians in the same form, in which an index means the same class.
      num_classes: lets the sides differ in length, by adding unseen classes to the end of each
        until it has so many. Static under `jit`.

    Returns:
      The pooled Gaussians. A class that only one side has seen is unchanged, but for a shared
      covariance. One that both have is cut back to its rank, if it has one.

    Examples:
      >>> old = fit_gaussians(jnp.array([[0.0], [2]]), jnp.array([0, 0]), num_classes=1)
      >>> new = fit_gaussians(jnp.array([[4.0], [9]]), jnp.array([0, 1]), num_classes=2)
      >>> merge_gaussians(old, new, num_classes=2).means.tolist()
      [[2.0], [9.0]]

    References:
      The pairwise update of Chan, Golub and LeVeque (1979).
    """
    if num_classes is not None:
        if (longest := max(len(a.counts), len(b.counts))) > num_classes:
            raise ValueError(f"`num_classes` is {num_classes}, but a side has {longest} classes")
        a, b = (moments.with_unseen_classes(side, num_classes) for side in (a, b))
    message = "`a` and `b` must have equal forms and shapes; `num_classes=` adds classes"
    chex.assert_trees_all_equal_structs(a, b, custom_message=message)
    chex.assert_trees_all_equal_shapes(a, b, custom_message=message)
    return moments.merge(a, b)


def push_gaussians(
    key: jax.Array | None,
    gaussians: ClassGaussians,
    adapter_fn: Callable[[jax.Array], jax.Array],
    *,
    num_samples: int = 10_000,
    exact: bool = False,
) -> ClassGaussians:
    """Moves each class into a new feature space. It passes no gradient.

    It samples the class, maps the samples, and fits a Gaussian to them. That alone changes a
    covariance by about sqrt(d / num_samples). For an affine map, `exact` has no such error:

        mean' = mean @ matrix + bias,    S' = matrix.T @ S @ matrix

    Args:
      key: a JAX random key, or None if `exact`.
      gaussians: the classes, in any form. They may be singular.
      adapter_fn: maps (n, d) rows to (n, e). Under `jit`, pass an `AffineMap` or a
        `jax.tree_util.Partial` as an argument, or close over a plain function.
      num_samples: for each class. Static under `jit`.
      exact: uses the closed form, and needs an `AffineMap`. Static under `jit`.

    Returns:
      The e-dimensional Gaussians, in the same form and with the same counts.

    Examples:
      >>> classes = fit_gaussians(jnp.array([[0.0], [2]]), jnp.array([0, 0]), num_classes=1)
      >>> moved = push_gaussians(None, classes, AffineMap(3 * jnp.eye(1), jnp.ones(1)), exact=True)
      >>> moved.means.tolist(), moved.covariances.tolist()
      ([[4.0]], [[[18.0]]])

    References:
      The transport of old classes through the map A_t, in AdaGauss and GATF.
    """
    key, gaussians = replicated(jax.lax.stop_gradient((key, _stacked(gaussians))))
    if exact:
        if not isinstance(adapter_fn, AffineMap):
            raise TypeError("`exact=True` needs an AffineMap as `adapter_fn`")
        as_rows("gaussians.means", gaussians.means, columns=len(adapter_fn.matrix))
        return jax.lax.stop_gradient(moments.push_exactly(gaussians, *replicated(adapter_fn)))
    if num_samples < 2:
        raise ValueError(f"`num_samples` must be at least 2, got {num_samples}")
    if key is None:
        raise TypeError("sampling needs a `key`")
    return jax.lax.stop_gradient(moments.push_samples(key, gaussians, adapter_fn, num_samples))


@by_row_on_any_mesh
def class_distances(
    features: ArrayLike,
    gaussians: ClassGaussians,
    *,
    shrinkage: float = 3.0,
    normalize: bool = True,
) -> jax.Array:
    """Returns the squared Mahalanobis distance of each feature to each class.

        (z - mean) (S + shrinkage mean(diag(S)) I)^-1 (z - mean).T

    Each call factors every covariance. To classify many batches, use `factor_gaussians`.

    Args:
      features: (..., n, d) rows to classify, by the smallest distance.
      gaussians: the classes, in any form. They get no gradient. One with no spread at all is
        taken to have the identity as its covariance.
      shrinkage: a rounding error's worth is always added, so that a singular covariance gives
        finite distances.
      normalize: scales z and the mean to length 1, and uses the correlation matrix. Diagonal
        covariances, which have no correlations, are scaled to a determinant of 1 instead.
        Static under `jit`.

    Returns:
      (..., n, classes) distances. A class that has not been seen is infinitely far.

    Examples:
      >>> classes = fit_gaussians(jnp.array([[0.0], [2]]), jnp.array([0, 0]), num_classes=2)
      >>> class_distances(jnp.array([[5.0]]), classes, shrinkage=1.0, normalize=False).tolist()
      [[4.0, inf]]

    References:
      The classifier of AdaGauss and GATF, after FeCAM (Goswami et al., 2023).
    """
    rows = as_rows("features", features, columns=gaussians.means.shape[1])
    if jax.export.is_symbolic_dim(rows.size):  # Exported graphs get products, and no solve.
        return _factored(_stacked(gaussians), shrinkage, normalize).distances(rows)
    return _class_distances(rows, _stacked(gaussians), shrinkage, normalize)


class FactoredGaussians(NamedTuple):
    """Classes that `factor_gaussians` has prepared. A pytree, whose fields are internal."""

    means: jax.Array  # already whitened by `shared`
    counts: jax.Array
    normalize: jax.Array
    shared: forms.Whitening
    by_class: forms.Whitening

    def distances(self, features: ArrayLike) -> jax.Array:
        """Returns the (..., n, classes) `class_distances` of (..., n, d) features."""
        return _factored_distances(features, self)


for kind in (ClassGaussians, FactoredGaussians):
    jax.export.register_namedtuple_serialization(kind, serialized_name=f"spma_jax.{kind.__name__}")


@on_any_mesh
def factor_gaussians(
    gaussians: ClassGaussians, *, shrinkage: float = 3.0, normalize: bool = True
) -> FactoredGaussians:
    """Precomputes the part of `class_distances` that does not depend on the features.

    For each shrunk covariance S, it finds a W with

        W W.T = S^-1,    so that the distance is |(z - mean) W|^2.

    Args:
      gaussians: the classes, in any form. They get no gradient.
      shrinkage: as for `class_distances`.
      normalize: as for `class_distances`. Static under `jit`.

    Returns:
      A pytree of the same size as `gaussians`, with a method `distances(features)`.

    Examples:
      >>> classes = fit_gaussians(jnp.array([[0.0], [2]]), jnp.array([0, 0]), num_classes=2)
      >>> factored = factor_gaussians(classes, shrinkage=1.0, normalize=False)
      >>> factored.distances(jnp.array([[5.0]])).tolist()
      [[4.0, inf]]

    References:
      The classifier of AdaGauss and GATF.
    """
    return _factored(_stacked(gaussians), shrinkage, normalize)


def _stacked(gaussians: ClassGaussians) -> ClassGaussians:
    """Makes an array of each field that is a plain list or tuple, with an entry for each class."""
    return ClassGaussians._make(
        jnp.asarray(x) if type(x) in (list, tuple) else x for x in gaussians
    )


@functools.partial(jax.jit, static_argnames="normalize")
def _factored(gaussians: ClassGaussians, shrinkage: float, normalize: bool) -> FactoredGaussians:
    means, covariances, counts = jax.lax.stop_gradient(gaussians)
    means = unit_rows(as_float(means)) if normalize else as_float(means)
    whitening = functools.partial(forms.whitening, shrinkage=shrinkage, normalize=normalize)
    if isinstance(covariances, SharedCovariance):
        shared, by_class = whitening(covariances), forms.Whitening()
    else:
        shared, by_class = forms.Whitening(), jax.lax.map(whitening, covariances)
    return FactoredGaussians(shared(means), counts, jnp.asarray(normalize), shared, by_class)


@by_row_on_any_mesh
@jax.jit
def _factored_distances(features: ArrayLike, classes: FactoredGaussians) -> jax.Array:
    rows = as_rows("features", features, columns=classes.means.shape[1])
    classes = jax.lax.stop_gradient(classes)
    whitened = classes.shared(jnp.where(classes.normalize, unit_rows(rows), rows))

    def to_class(index: jax.Array) -> jax.Array:
        offsets = forms.of_class(classes.by_class, index)(whitened - classes.means[index])
        return jnp.square(offsets).sum(-1).astype(rows.dtype)

    values_each = rows.size + sum(array[0].size for array in jax.tree.leaves(classes.by_class))
    return _by_class(to_class, classes.counts, values_each)


@functools.partial(jax.jit, static_argnames="normalize")
def _class_distances(
    rows: jax.Array, gaussians: ClassGaussians, shrinkage: float, normalize: bool
) -> jax.Array:
    if isinstance(gaussians.covariances, tuple):  # The compact forms are cheap to factor.
        return _factored(gaussians, shrinkage, normalize).distances(rows)
    means, covariances, counts = jax.lax.stop_gradient(gaussians)
    dim = rows.shape[-1]
    flat, means = rows.reshape(-1, dim), means.astype(rows.dtype)
    if normalize:
        flat, means = unit_rows(flat), unit_rows(means)

    def to_class(index: jax.Array) -> jax.Array:
        factor = forms.cholesky_factor(covariances[index].astype(rows.dtype), shrinkage, normalize)
        whitened = jax.scipy.linalg.solve_triangular(factor, (flat - means[index]).T, lower=True)
        return jnp.square(whitened).sum(0).reshape(rows.shape[:-1])

    return _by_class(to_class, counts, rows.size + dim**2)


def _by_class(
    to_class: Callable[[jax.Array], jax.Array], counts: jax.Array, values_each: int
) -> jax.Array:
    found = map_in_blocks(to_class, len(counts), values_each)
    return jnp.where(counts > 0, jnp.moveaxis(found, 0, -1), jnp.inf)
