"""Each class's count and mean, and the scatter about the means."""

from typing import Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from spma_jax._maths.linear_algebra import Array, class_grams, class_sums, gram, namespace
from spma_jax._maths.rows import as_mask, known_labels, known_values
from spma_jax._maths.sharding import on_any_mesh

# Less than this share of a class's count, left over by `remove`, is rounding.
_RESOLUTION = 2**-22


class Deviations(NamedTuple):
    """A scatter kept as the (n, d) rows whose Gram matrix it is. It suits n far below d."""

    rows: Array


class Sums(NamedTuple):
    """All that a head needs to know of the examples so far.

    Attributes:
      counts: (classes,) total weight of each class's examples.
      origin: (d,) point near the first examples, which keeps means accurate far from zero.
      offsets: (classes, d) means minus the origin.
      scatter: the weighted sum of (z - mean).T (z - mean), in the form that `start` was given.
    """

    counts: Array
    origin: Array
    offsets: Array
    scatter: Array  # or `Deviations`, or None

    @property
    def means(self) -> Array:
        """(classes, d) means, which are zero for a class with no examples."""
        return (self.origin + self.offsets) * (self.counts > 0)[:, None]

    def shared_scatter(self, columns: slice = slice(None)) -> Array:
        """Returns the scatter of all classes together, among some of the features."""
        if self.scatter is None:
            raise ValueError('this head needs a scatter, but the sums began with scatter="none"')
        if isinstance(self.scatter, Deviations):
            return gram(self.scatter.rows[:, columns])
        part = self.scatter[..., columns, columns]
        return part.sum(0) if part.ndim == 3 else part


def start(
    num_classes: int,
    dim: int,
    *,
    scatter: Literal["shared", "each", "deviations", "none"] = "shared",
    on_host: bool = False,
) -> Sums:
    """Returns the sums of no examples.

    Args:
      num_classes: how many classes there is room for. `regroup` makes more room.
      dim: the number of features.
      scatter: "shared" keeps one (d, d) matrix. "each" keeps one for each class, as FeCAM needs.
        "none" is enough for the nearest mean. "deviations" grows with every batch.
      on_host: gives NumPy arrays of float64, in place of JAX's of float32.
    """
    chex.assert_scalar_positive(int(num_classes), custom_message="`num_classes` must be positive")
    zeros = np.zeros if on_host else jnp.zeros
    shapes = {"shared": (dim, dim), "each": (num_classes, dim, dim), "deviations": (0, dim)}
    if scatter not in (*shapes, "none"):
        raise ValueError(f"`scatter` must be one of {', '.join(shapes)} or none, got {scatter!r}")
    spread = None if scatter == "none" else zeros(shapes[scatter])
    held = Deviations(spread) if scatter == "deviations" else spread
    return Sums(zeros(num_classes), zeros(dim), zeros((num_classes, dim)), held)


@on_any_mesh
def add(
    sums: Sums,
    features: ArrayLike,
    labels: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    where: ArrayLike | None = None,
    axis_name: str | None = None,
) -> Sums:
    """Returns the sums with a batch of examples more.

    Args:
      sums: of the examples so far.
      features: (..., n, d).
      labels: (..., n) class of each row, from 0.
      weights: (..., n) numbers from 0 up. A row counts as so many copies of it.
      where: (..., n) mask of the rows to add.
      axis_name: of the `pmap` or `shard_map` whose devices share the rows.

    Raises:
      ValueError: for a negative weight, or a kept label that the sums have no room for. Where
        that is traced and so cannot be known, the row is left out.

    References:
      The pairwise update of Chan, Golub and LeVeque (1979).
    """
    return _with_batch(sums, _batch(sums, features, labels, weights, where), 1, axis_name)


@on_any_mesh
def remove(
    sums: Sums,
    features: ArrayLike,
    labels: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    where: ArrayLike | None = None,
    axis_name: str | None = None,
) -> Sums:
    """Undoes `add` with these arguments. It cannot tell whether the examples were ever added."""
    if isinstance(sums.scatter, Deviations):
        raise ValueError('nothing can be removed from sums that began with scatter="deviations"')
    return _with_batch(sums, _batch(sums, features, labels, weights, where), -1, axis_name)


@on_any_mesh
def merge(a: Sums, b: Sums) -> Sums:
    """Returns the sums of both sides' examples. An index must mean the same class in both."""
    message = "`a` and `b` must have equal forms and shapes; `regroup` adds classes"
    chex.assert_trees_all_equal_structs(a, b, custom_message=message)
    chex.assert_equal_shape([a.offsets, b.offsets], custom_message=message)
    xp, (joined, moves) = namespace(a, b), _with_means(a, b)
    if isinstance(a.scatter, Deviations) and isinstance(b.scatter, Deviations):
        joined = joined._replace(scatter=Deviations(xp.concat([a.scatter.rows, b.scatter.rows])))
    elif a.scatter is not None:
        chex.assert_equal_shape([a.scatter, b.scatter], custom_message=message)
        joined = joined._replace(scatter=a.scatter + b.scatter)
    return _with_squares(joined, moves, xp.arange(len(moves)), 1)


@on_any_mesh
def regroup(sums: Sums, labels: ArrayLike, num_classes: int) -> Sums:
    """Returns the sums as if each class had been added under a new label.

    Args:
      sums: of the examples so far.
      labels: (classes,) new label of each class. Classes that share one are merged. A label of -1
        drops a class, though a shared scatter keeps what it added.
      num_classes: of the result. Static under `jit`.
    """
    xp = namespace(sums, labels)
    chex.assert_shape(new := xp.asarray(labels), sums.counts.shape)
    _require_room(known_labels(labels, None), -1, num_classes)
    weights, new = xp.where(new >= 0, sums.counts, 0), xp.maximum(new, 0)
    counts, offsets = _class_means(sums.offsets, new, weights, num_classes, None)
    scatter = sums.scatter
    if _is_by_class(scatter):
        flat, is_kept = xp.reshape(scatter, (len(new), -1)), weights > 0
        scatter = class_sums(flat, new, is_kept.astype(flat.dtype), num_classes)
        scatter = scatter.reshape(num_classes, len(sums.origin), -1)
    moves = xp.sqrt(weights)[:, None] * (sums.offsets - offsets[new])
    return _with_squares(Sums(counts, sums.origin, offsets, scatter), moves, new, 1)


class _Batch(NamedTuple):
    rows: Array  # (n, d)
    labels: Array
    weights: Array
    is_plain: bool  # if every weight is 1


def _batch(
    sums: Sums,
    features: ArrayLike,
    labels: ArrayLike,
    weights: ArrayLike | None,
    where: ArrayLike | None,
) -> _Batch:
    """Returns the checked examples, with leading axes flattened, and masked ones at weight 0."""
    xp, (classes, dim) = namespace(sums, features, labels, weights, where), sums.offsets.shape
    rows, given = xp.asarray(features), xp.asarray(labels)
    rows = xp.asarray(rows, xp.promote_types(rows.dtype, xp.float32))
    chex.assert_shape(rows, (..., None, dim), custom_message=f"`features` must be (..., n, {dim})")
    shape = rows.shape[:-1]
    chex.assert_shape(given, shape, custom_message=f"`labels` must be {shape}")
    chex.assert_type(given, int, custom_message="`labels` must be integers")
    _require_room(known_labels(labels, where), 0, classes)
    shares = xp.ones(shape, rows.dtype) if weights is None else xp.asarray(weights, rows.dtype)
    chex.assert_shape(shares, shape, custom_message=f"`weights` must be {shape}")
    is_kept = True if where is None else xp.asarray(as_mask(where, shape))
    shares = xp.where(is_kept & (given >= 0) & (given < classes), shares, 0)
    known = None if weights is None else known_values(shares)
    if known is not None and not (np.isfinite(known) & (known >= 0)).all():
        raise ValueError("`weights` must be finite, and not negative. `remove` takes examples out.")
    if not (is_plain := xp is np and weights is None and where is None):
        rows, shares = xp.where(shares[..., None] > 0, rows, 0), xp.maximum(shares, 0)
    flat = xp.clip(given.astype(int).ravel(), 0, classes - 1)
    return _Batch(rows.reshape(-1, dim), flat, shares.ravel(), is_plain)


def _require_room(labels: np.ndarray, least: int, classes: int) -> None:
    if len(wrong := labels[(labels < least) | (labels >= classes)]):
        raise ValueError(f"`labels` holds {wrong[-1]}, but there is room for {classes} classes")


def _with_batch(sums: Sums, batch: _Batch, sign: int, axis_name: str | None) -> Sums:
    xp, (rows, labels, weights, is_plain) = namespace(batch), batch
    # Offsets from any point among the rows keep their accuracy, however far they lie from zero.
    total = _over_devices(weights.sum(), axis_name)
    centre = _over_devices(weights @ rows, axis_name) / xp.where(total > 0, total, 1)
    rows = rows - centre
    counts, offsets = _class_means(rows, labels, weights, len(sums.counts), axis_name)
    joined, moves = _with_means(sums, Sums(sign * counts, centre, offsets, None))
    if sums.scatter is None:
        return joined
    rows -= offsets[labels]
    if not is_plain:
        rows *= xp.sqrt(weights)[:, None]
    if axis_name is not None:  # Every device has all the moves, and adds its share of them.
        moves = moves / jax.lax.axis_size(axis_name) ** 0.5
    moved = np.flatnonzero(moves.any(1)) if xp is np else xp.arange(len(moves))
    rows = xp.concat([rows, moves[moved].astype(rows.dtype)])
    return _with_squares(joined, rows, xp.concat([labels, moved]), sign, axis_name)


def _class_means(
    rows: Array, labels: Array, weights: Array, classes: int, axis_name: str | None
) -> tuple[Array, Array]:
    xp = namespace(rows, labels, weights)
    counts = xp.bincount(labels, weights, **{"minlength" if xp is np else "length": classes})
    counts, totals = _over_devices((counts, class_sums(rows, labels, weights, classes)), axis_name)
    return counts, totals / xp.where(counts > 0, counts, 1).astype(totals.dtype)[:, None]


def _with_means(a: Sums, b: Sums) -> tuple[Sums, Array]:
    """Returns `a` with the counts and means of both, and rows whose squares the scatter gains."""
    xp = namespace(a, b)
    origin = xp.where(a.counts.any(), a.origin, b.origin)
    gaps = b.offsets + (b.origin - origin) - a.offsets
    counts = a.counts + b.counts
    is_left = counts > xp.minimum(_RESOLUTION * a.counts, 0.5)
    share = xp.where(is_left, b.counts / xp.where(is_left, counts, 1), 0)
    offsets = (a.offsets + share[:, None] * gaps) * is_left[:, None]
    moves = xp.sqrt(abs(a.counts * share))[:, None] * gaps
    return Sums(counts * is_left, origin, offsets, a.scatter), moves


def _with_squares(
    sums: Sums, rows: Array, labels: Array, sign: int, axis_name: str | None = None
) -> Sums:
    """Returns the sums with the rows' squares added to the scatter, or with -1 taken from it."""
    xp, scatter = namespace(sums, rows), sums.scatter
    if scatter is None:
        return sums
    if isinstance(scatter, Deviations):
        rows = rows if axis_name is None else jax.lax.all_gather(rows, axis_name, tiled=True)
        return sums._replace(scatter=Deviations(xp.concat([scatter.rows, rows])))
    if rows.dtype.itemsize > scatter.dtype.itemsize and not _is_by_class(scatter):
        rows = rows.astype(scatter.dtype)
    squares = class_grams(rows, labels, len(scatter)) if _is_by_class(scatter) else gram(rows)
    squares = xp.asarray(_over_devices(squares, axis_name), scatter.dtype)
    if sign < 0:
        return sums._replace(scatter=scatter - squares)
    squares += scatter  # in place on the host, where a wide matrix is slow to allocate
    return sums._replace(scatter=squares)


def _is_by_class(scatter: Array | Deviations | None) -> bool:
    return getattr(scatter, "ndim", 0) == 3


def _over_devices(values: Array, axis_name: str | None) -> Array:
    return values if axis_name is None else jax.lax.psum(values, axis_name)
