"""The losses that compare a batch's rows with each other."""

import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from spma_jax._maths.distances import distinct_pairs, gram, pairwise_distances
from spma_jax._maths.rows import masked_mean, masked_rows, teacher_rows, unit_rows
from spma_jax._maths.sharding import on_any_mesh, whole_batch

_sum_pairs = functools.partial(jnp.sum, axis=(-2, -1))


@on_any_mesh
def geometry_loss(
    features: ArrayLike,
    teacher_features: ArrayLike,
    *,
    pairs: str = "all",
    where: ArrayLike | None = None,
    axis_name: str | None = None,
) -> jax.Array:
    """Penalises a change in the distances between rows, up to their scale.

        mean over i != j of (D_ij - D0_ij)^2,    with D_ij = |z_i - z_j| / mean distance

    and D0 the same for the teacher.

    Args:
      features: (..., n, d) from the student.
      teacher_features: (..., n, e) of the same inputs. They get no gradient.
      pairs: "all" pairs every row with every other, across any leading axes. "within" pairs only
        the n rows of each example, and averages the examples. Static under `jit`.
      where: (..., n) mask of the rows to use.
      axis_name: of the `pmap` or `shard_map` whose devices share the batch.

    Returns:
      A scalar. Fewer than 2 rows give 0, and such an example is left out of the average.

    Examples:
      >>> teacher = jnp.array([[0.0], [1], [3]])
      >>> float(geometry_loss(2 * teacher + 5, teacher))
      0.0
      >>> round(float(geometry_loss(jnp.array([[0.0], [2], [3]]), teacher)), 4)
      0.1667

    References:
      SPMA, section 3.4: L_geo in equation 2.
    """
    return Distances.of(paired(features, teacher_features, pairs, where, axis_name)).geometry()


@on_any_mesh
def smoothness_loss(
    features: ArrayLike,
    teacher_features: ArrayLike,
    *,
    num_neighbors: int = 6,
    temperature: float = 1.0,
    pairs: str = "all",
    where: ArrayLike | None = None,
    axis_name: str | None = None,
) -> jax.Array:
    """Penalises a change in the distances between the teacher's nearest neighbours.

        sum(w_ij (D_ij - D0_ij)^2) / sum(w_ij),    with w_ij = exp(-D0_ij / temperature)

    over the pairs of which either row is among the other's nearest. D is as in `geometry_loss`.

    Args:
      features: (..., n, d) from the student.
      teacher_features: (..., n, e) of the same inputs. They get no gradient.
      num_neighbors: of each row, among those that it is paired with. Static under `jit`.
      temperature: lower gives the closest neighbours more of the weight.
      pairs: "all" or "within", as for `geometry_loss`. Static under `jit`.
      where: (..., n) mask of the rows to use.
      axis_name: of the `pmap` or `shard_map` whose devices share the batch.

    Returns:
      A scalar. Fewer than 3 rows give 0, and such an example is left out of the average.

    Examples:
      >>> student, teacher = jnp.array([[0.0], [2], [3]]), jnp.array([[0.0], [1], [3]])
      >>> round(float(smoothness_loss(student, teacher, num_neighbors=1)), 4)
      0.25

    References:
      SPMA, section 3.4: L_smooth in equation 2.
    """
    found = Distances.of(paired(features, teacher_features, pairs, where, axis_name))
    return found.smoothness(num_neighbors, temperature)


@on_any_mesh
def cosine_gram_loss(
    features: ArrayLike,
    reference: ArrayLike,
    *,
    pairs: str = "all",
    where: ArrayLike | None = None,
    axis_name: str | None = None,
) -> jax.Array:
    """Penalises a change in the angles between rows.

        mean over i and j of (cos(z_i, z_j) - cos(r_i, r_j))^2

    Args:
      features: (..., n, d) rows z.
      reference: (..., n, e) rows r of the same inputs. They get no gradient.
      pairs: "all" or "within", as for `geometry_loss`. Static under `jit`.
      where: (..., n) mask of the rows to use.
      axis_name: of the `pmap` or `shard_map` whose devices share the batch.

    Returns:
      A scalar.

    Examples:
      >>> float(cosine_gram_loss(jnp.array([[1.0, 0], [2, 0]]), jnp.eye(2)))
      0.5

    References:
      The pairwise term of GATF's released code. The paper does not have it.
    """
    batch = paired(features, reference, pairs, where, axis_name, teacher_name="reference")
    difference = gram(unit_rows(batch.student)) - gram(unit_rows(batch.teacher))
    count = batch.mask.sum(-1, dtype=difference.dtype)
    return batch.average(_sum_pairs(jnp.square(difference)) / jnp.maximum(count, 1) ** 2, 1)


class PairedRows(NamedTuple):
    """Rows that are paired along their last leading axis. Masked ones are zero."""

    mask: jax.Array
    student: jax.Array
    teacher: jax.Array
    axis_name: str | None = None  # of the devices that hold the other examples

    def average(self, losses: jax.Array, fewest_rows: int) -> jax.Array:
        return masked_mean(losses, self.mask.sum(-1) >= fewest_rows, self.axis_name)


def paired(
    features: ArrayLike,
    teacher_features: ArrayLike,
    pairs: str,
    where: ArrayLike | None,
    axis_name: str | None,
    teacher_name: str = "teacher_features",
) -> PairedRows:
    if pairs not in ("all", "within"):
        raise ValueError(f"`pairs` must be 'all' or 'within', got {pairs!r}")
    student, mask = masked_rows("features", features, where)
    teacher = teacher_rows(teacher_name, teacher_features, mask)
    if pairs == "within" and mask.ndim > 1:
        return PairedRows(mask, student, teacher, axis_name)
    mask, student, teacher = whole_batch(axis_name, mask, student, teacher)
    return PairedRows(mask, student, teacher)


class Distances(NamedTuple):
    """The student's and the teacher's pairwise distances, each divided by its own mean."""

    rows: PairedRows
    student: jax.Array
    teacher: jax.Array

    @classmethod
    def of(cls, rows: PairedRows) -> "Distances":
        def scaled(side: jax.Array) -> jax.Array:
            matrix = pairwise_distances(side, rows.mask)
            return matrix / jnp.maximum(_mean_of_pairs(matrix, rows.mask), 1e-6)[..., None, None]

        return cls(rows, scaled(rows.student), scaled(rows.teacher))

    def geometry(self) -> jax.Array:
        errors = jnp.square(self.student - self.teacher)
        return self.rows.average(_mean_of_pairs(errors, self.rows.mask), 2)

    def smoothness(self, num_neighbors: int, temperature: float) -> jax.Array:
        message = "`num_neighbors` must be positive"
        chex.assert_scalar_positive(num_neighbors, custom_message=message)
        pairs = distinct_pairs(self.rows.mask)
        nearness = jnp.where(pairs, -self.teacher, -jnp.inf)
        _, nearest = jax.lax.top_k(nearness, min(num_neighbors, pairs.shape[-1]))
        linked = jnp.put_along_axis(jnp.zeros_like(pairs), nearest, True, axis=-1, inplace=False)
        weights = jnp.where((linked | linked.mT) & pairs, jnp.exp(-self.teacher / temperature), 0)
        errors = _sum_pairs(weights * jnp.square(self.student - self.teacher))
        return self.rows.average(errors / jnp.maximum(_sum_pairs(weights), 1e-6), 3)


def _mean_of_pairs(matrix: jax.Array, mask: jax.Array) -> jax.Array:
    """Returns the mean over pairs of two different kept rows. All other entries must be zero."""
    count = mask.sum(-1, dtype=matrix.dtype)
    return _sum_pairs(matrix) / jnp.maximum(count * (count - 1), 1)
