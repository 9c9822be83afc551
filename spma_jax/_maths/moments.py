"""Fits, pools and moves the means and covariances of classes, in each form of covariance."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from spma_jax._maths import covariances as forms
from spma_jax._maths.blocks import summarise_groups
from spma_jax._maths.covariances import DiagonalCovariances, LowRankCovariances, SharedCovariance
from spma_jax._maths.rows import as_float, as_rows, centre_rows, clear_rows, product
from spma_jax._maths.sharding import elementwise_on_any_mesh, on_any_mesh, replicated

_FEWEST_BLOCK_ROWS, _MOST_BLOCK_ROWS = 64, 4096


class ClassGaussians(NamedTuple):
    """A Gaussian for each class. A pytree.

    Attributes:
      means: (classes, d).
      covariances: unbiased and never shrunk. A (classes, d, d) array, or a `SharedCovariance`,
        `DiagonalCovariances` or `LowRankCovariances`.
      counts: (classes,) how many rows each was fitted to. 0 marks a class that has not been seen.
    """

    means: jax.Array
    covariances: forms.Covariances
    counts: jax.Array


@functools.partial(jax.jit, static_argnames=("num_classes", "form", "rank"))
def fit(
    rows: jax.Array, labels: jax.Array, num_classes: int, form: str, rank: int
) -> ClassGaussians:
    """Fits a Gaussian to each class of (n, d) rows. A row labelled `num_classes` is left out."""
    block_rows = min(max(-(-len(rows) // num_classes), _FEWEST_BLOCK_ROWS), _MOST_BLOCK_ROWS)
    by_class = functools.partial(summarise_groups, rows, labels, num_classes, block_rows)
    if form == "full":
        return by_class(_moments, _pooled)
    if form == "low_rank":
        return by_class(
            _moments, _pooled, lambda one: one._replace(covariances=forms.low_rank(one[1], rank))
        )
    means, variances, counts = by_class(functools.partial(_moments, diagonal=True), _pooled)
    if form == "diagonal":
        return ClassGaussians(means, DiagonalCovariances(variances), counts)
    centred = clear_rows(rows - means[labels], labels < num_classes)
    shared = product(centred.T, centred) / jnp.maximum(_degrees_of_freedom(counts).sum(), 1)
    return ClassGaussians(means, SharedCovariance(shared), counts)


@elementwise_on_any_mesh
@jax.jit
def merge(a: ClassGaussians, b: ClassGaussians) -> ClassGaussians:
    if isinstance(a.covariances, LowRankCovariances):
        return jax.lax.map(lambda pair: _pooled_low_rank(*pair), (a, b))
    if isinstance(a.covariances, DiagonalCovariances):
        both = jax.vmap(_pooled)(*(x._replace(covariances=x.covariances.variances) for x in (a, b)))
        return both._replace(covariances=DiagonalCovariances(both.covariances))
    if not isinstance(a.covariances, SharedCovariance):
        return jax.vmap(_pooled)(a, b)
    both = jax.vmap(_pooled)(*(x._replace(covariances=jnp.zeros_like(x.means)) for x in (a, b)))
    offsets = as_float(b.means) - a.means
    weights = a.counts * (b.counts.astype(offsets.dtype) / jnp.maximum(both.counts, 1))
    scatter = product(offsets.T * weights, offsets)
    scatter += sum(_degrees_of_freedom(x.counts).sum() * x.covariances.matrix for x in (a, b))
    shared = scatter / jnp.maximum(_degrees_of_freedom(both.counts).sum(), 1)
    return both._replace(covariances=SharedCovariance(shared))


@on_any_mesh
def with_unseen_classes(gaussians: ClassGaussians, num_classes: int) -> ClassGaussians:
    def padded(part: jax.Array | SharedCovariance) -> jax.Array | SharedCovariance:
        if isinstance(part, SharedCovariance):
            return part
        return jnp.pad(part, [(0, num_classes - len(part)), *[(0, 0)] * (part.ndim - 1)])

    return jax.tree.map(padded, gaussians, is_leaf=lambda part: isinstance(part, SharedCovariance))


@jax.jit
def push_exactly(gaussians: ClassGaussians, matrix: jax.Array, bias: jax.Array) -> ClassGaussians:
    def moved(covariance: forms.Covariances) -> jax.Array:
        return product(product(matrix.T, forms.as_matrix(covariance)), matrix)

    means, covariances, counts = gaussians
    means = clear_rows(product(as_float(means), matrix) + bias, counts > 0)
    if isinstance(covariances, SharedCovariance):
        return ClassGaussians(means, SharedCovariance(moved(covariances)), counts)
    pushed = jax.lax.map(lambda one: forms.in_form_of(one, moved(one)), covariances)
    return ClassGaussians(means, pushed, counts)


def push_samples(
    key: jax.Array,
    gaussians: ClassGaussians,
    adapter_fn: Callable[[jax.Array], jax.Array],
    num_samples: int,
) -> ClassGaussians:
    means, covariances, counts = jax.tree.map(jnp.asarray, gaussians)
    means, keys = as_float(means), jax.random.split(key, len(means))
    is_shared = isinstance(covariances, SharedCovariance)
    shared_root = _root(forms.as_matrix(covariances)) if is_shared else None

    def push(index: jax.Array) -> tuple[jax.Array, forms.Covariances]:
        covariance = forms.of_class(covariances, index)
        root = _root(forms.as_matrix(covariance)) if shared_root is None else shared_root
        noise = jax.random.normal(keys[index], (num_samples, len(root)), means.dtype)
        with jax.default_matmul_precision("highest"):
            moved = replicated(adapter_fn(means[index] + product(noise, root)))
        moved = as_rows("adapter_fn's result", moved, leading=(num_samples,))
        # XLA would otherwise reduce this constant while it compiles, and warn of the time.
        every_row = jax.lax.optimization_barrier(jnp.ones(num_samples, bool))
        mean, matrix, _ = _moments(moved, every_row)
        return mean, forms.in_form_of(covariance, matrix)

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(push, 0))

    def push_if_seen(index: jax.Array) -> tuple[jax.Array, forms.Covariances]:
        return jax.lax.cond(counts[index] > 0, push, lambda _: blank, index)

    if not is_shared:
        return ClassGaussians._make([*jax.lax.map(push_if_seen, jnp.arange(len(means))), counts])
    weights = _degrees_of_freedom(counts) / jnp.maximum(_degrees_of_freedom(counts).sum(), 1)

    def pool(total: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        mean, (matrix,) = push_if_seen(index)
        return total + weights[index].astype(total.dtype) * matrix, mean

    shared, moved_means = jax.lax.scan(pool, blank[1].matrix, jnp.arange(len(means)))
    return ClassGaussians(moved_means, SharedCovariance(shared), counts)


def _root(covariance: jax.Array) -> jax.Array:
    """Returns the symmetric square root, which unlike a Cholesky factor exists if singular."""
    values, vectors = jnp.linalg.eigh(covariance)
    return product(vectors * jnp.sqrt(jnp.maximum(values, 0)), vectors.T)


def _moments(rows: jax.Array, mask: jax.Array, diagonal: bool = False) -> ClassGaussians:
    (centred, mean), count = centre_rows(rows, mask), mask.sum()
    scatter = jnp.square(centred).sum(0) if diagonal else product(centred.T, centred)
    return ClassGaussians(mean, scatter / jnp.maximum(count - 1, 1), count)


def _pooled(a: ClassGaussians, b: ClassGaussians) -> ClassGaussians:
    """Merges two Gaussians of one class, whose covariances are matrices or vectors of variances."""
    offset, count = as_float(b.means) - a.means, a.counts + b.counts
    share = b.counts.astype(offset.dtype) / jnp.maximum(count, 1)
    within = (a.counts - 1) * as_float(a.covariances) + (b.counts - 1) * as_float(b.covariances)
    between = jnp.outer(offset, offset) if within.ndim == 2 else jnp.square(offset)
    covariance = (within + a.counts * share * between) / jnp.maximum(count - 1, 1)
    both = ClassGaussians(a.means + share * offset, covariance, count)
    return jax.tree.map(
        lambda *x: jnp.where(b.counts == 0, x[0], jnp.where(a.counts == 0, x[1], x[2])), a, b, both
    )


def _pooled_low_rank(a: ClassGaussians, b: ClassGaussians) -> ClassGaussians:
    def both() -> ClassGaussians:
        pooled = _pooled(*(x._replace(covariances=forms.as_matrix(x.covariances)) for x in (a, b)))
        return pooled._replace(covariances=forms.in_form_of(a.covariances, pooled.covariances))

    case = jnp.where(b.counts == 0, 0, jnp.where(a.counts == 0, 1, 2))
    return jax.lax.switch(case, [lambda: a, lambda: b, both])


def _degrees_of_freedom(counts: jax.Array) -> jax.Array:
    return jnp.maximum(counts - 1, 0)
