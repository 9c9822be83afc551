"""The losses of SPMA, which keep the geometry of a teacher's features."""

import chex
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from spma_jax._chart_geometry import ChartMemory, chart_logits, measure
from spma_jax._rows import (
    as_float,
    as_mask,
    as_rows,
    clear_rows,
    distances,
    masked_mean,
    paired_rows,
)


def distillation_loss(
    logits: ArrayLike,
    teacher_logits: ArrayLike,
    *,
    temperature: float = 2.0,
    where: ArrayLike | None = None,
) -> jax.Array:
    """T^2 times the mean KL(teacher || student) of (n, classes) logits softened by T."""
    student, teacher, mask = paired_rows("logits", logits, teacher_logits, where, same_width=True)
    return temperature**2 * _mean_kl(student / temperature, teacher / temperature, mask)


def geometry_loss(
    features: ArrayLike,
    teacher_features: ArrayLike,
    *,
    where: ArrayLike | None = None,
    axis_name: str | None = None,
) -> jax.Array:
    """Mean squared change in pairwise distances, each side scaled to a mean distance of 1.

    The features are (n, d), and the two widths may differ. Fewer than 2 rows give 0.
    """
    student, teacher, pairs = _distance_matrices(features, teacher_features, where, axis_name)
    return masked_mean(jnp.square(student - teacher), pairs)


def smoothness_loss(
    features: ArrayLike,
    teacher_features: ArrayLike,
    *,
    num_neighbors: int = 6,
    temperature: float = 1.0,
    where: ArrayLike | None = None,
    axis_name: str | None = None,
) -> jax.Array:
    """`geometry_loss` on the teacher's nearest neighbours in the batch, the closest weighing most.

    A pair counts if either row is among the other's `num_neighbors` (static under jit), with
    weight exp(-scaled teacher distance / temperature). Fewer than 3 rows give 0.
    """
    chex.assert_scalar_positive(num_neighbors, custom_message="`num_neighbors` must be positive")
    student, teacher, pairs = _distance_matrices(features, teacher_features, where, axis_name)
    _, nearest = jax.lax.top_k(jnp.where(pairs, -teacher, -jnp.inf), min(num_neighbors, len(pairs)))
    linked = jnp.put_along_axis(jnp.zeros_like(pairs), nearest, True, axis=1, inplace=False)
    weights = jnp.where((linked | linked.T) & pairs, jnp.exp(-teacher / temperature), 0)
    loss = jnp.sum(weights * jnp.square(student - teacher)) / jnp.maximum(weights.sum(), 1e-6)
    return jnp.where(pairs.any(1).sum() >= 3, loss, 0)


def chart_loss(
    features: ArrayLike,
    teacher_features: ArrayLike,
    memory: ChartMemory,
    *,
    temperature: float = 1.5,
    where: ArrayLike | None = None,
) -> jax.Array:
    """T^2 times the mean KL(teacher || student) of (n, d) features' soft chart assignments."""
    rows = as_rows("features", features, columns=memory.means.shape[1])
    student, teacher, mask = paired_rows("features", rows, teacher_features, where, same_width=True)
    return temperature**2 * _mean_kl(
        chart_logits(student, memory, temperature), chart_logits(teacher, memory, temperature), mask
    )


def continuation_loss(
    features: ArrayLike, memory: ChartMemory, *, where: ArrayLike | None = None
) -> jax.Array:
    """Penalises (n, d) new-data features that lie off, or far along, their best chart.

    Each limit is the chart's own 95th percentile plus a margin, which is wider along it.
    """
    rows, mask = _charted(features, memory, where)
    fit = measure(rows, memory)
    normal_limit, normal_spread = _limit_and_spread(memory.normal_quantiles, rows)
    tangent_limit, tangent_spread = _limit_and_spread(memory.tangent_quantiles, rows)
    off = jax.nn.relu(fit.normal - normal_limit - 0.25 * normal_spread)
    along = jax.nn.relu(fit.tangent - tangent_limit - 1.75 * tangent_spread)
    return masked_mean(_at_best_chart(off + 0.15 * along, fit.scores), mask)


def support_loss(
    features: ArrayLike,
    memory: ChartMemory,
    *,
    strict: bool = False,
    where: ArrayLike | None = None,
) -> jax.Array:
    """Penalises (n, d) new-data features whose best score is above the old 95th percentile.

    Unless `strict`, a soft gate forgives a margin to rows that lie clearly outside.
    """
    rows, mask = _charted(features, memory, where)
    limit, spread = _limit_and_spread(memory.score_quantiles, rows)
    scores = measure(rows, memory).scores
    excess = jnp.where(mask, _at_best_chart(scores, scores) - limit, 0)
    margin = 1.25 * spread
    gate = jnp.where(strict, 0, jax.nn.sigmoid((excess / margin - 0.5) / 0.2))
    return masked_mean((1 - gate) * jax.nn.relu(excess) + gate * jax.nn.relu(excess - margin), mask)


def parameter_drift_loss(params: chex.ArrayTree, teacher_params: chex.ArrayTree) -> jax.Array:
    """The mean, over the tensors of two like pytrees, of each one's mean squared change."""
    message = "`teacher_params` must have the structure and shapes of `params`"
    chex.assert_trees_all_equal_structs(params, teacher_params, custom_message=message)
    chex.assert_trees_all_equal_shapes(params, teacher_params, custom_message=message)
    drifts = jax.tree.map(
        lambda new, old: jnp.mean(jnp.square(as_float(new) - as_float(old))),
        params,
        jax.lax.stop_gradient(teacher_params),
    )
    return jnp.stack(jax.tree.leaves(drifts)).mean()


def retention_loss(
    features: ArrayLike,
    teacher_features: ArrayLike,
    logits: ArrayLike,
    teacher_logits: ArrayLike,
    memory: ChartMemory,
    *,
    distillation_weight: float = 0.9,
    geometry_weight: float = 0.1,
    smoothness_weight: float = 0.05,
    chart_weight: float = 0.0875,
    where: ArrayLike | None = None,
    axis_name: str | None = None,
) -> jax.Array:
    """SPMA-OG's distillation, geometry, smoothness and chart terms on a batch of anchors.

    The defaults are the `spma_og` preset. Add cross-entropy on the new and the anchor batch,
    and let this term decay over the fine-tuning (the paper's alpha, from 1 to 0.1).
    """
    z, teacher_z, mask = paired_rows("features", features, teacher_features, where, axis_name)
    scores = as_rows("logits", logits, rows=jnp.shape(features)[0])
    scores, teacher_scores, _ = paired_rows("logits", scores, teacher_logits, where, axis_name)
    return (
        distillation_weight * distillation_loss(scores, teacher_scores, where=mask)
        + geometry_weight * geometry_loss(z, teacher_z, where=mask)
        + smoothness_weight * smoothness_loss(z, teacher_z, where=mask)
        + chart_weight * chart_loss(z, teacher_z, memory, where=mask)
    )


def _mean_kl(logits: jax.Array, teacher_logits: jax.Array, mask: jax.Array) -> jax.Array:
    teacher = jax.nn.log_softmax(teacher_logits)
    # A class that the teacher rules out adds nothing, even if its logits are -inf.
    possible = jnp.exp(teacher) != 0
    divergences = optax.losses.kl_divergence_with_log_targets(
        jnp.where(possible, jax.nn.log_softmax(logits), 0), jnp.where(possible, teacher, 0)
    )
    return masked_mean(divergences, mask)


def _distance_matrices(
    features: ArrayLike, teacher_features: ArrayLike, where: ArrayLike | None, axis_name: str | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Both sides' distances, each over its own mean, and the mask of distinct, kept pairs."""
    student, teacher, mask = paired_rows("features", features, teacher_features, where, axis_name)
    pairs = mask & mask[:, None] & ~jnp.eye(len(mask), dtype=bool)

    def scaled_distances(rows: jax.Array) -> jax.Array:
        matrix = jnp.where(pairs, distances(rows, rows), 0)
        return matrix / jnp.maximum(masked_mean(matrix, pairs), 1e-6)

    return scaled_distances(student), scaled_distances(teacher), pairs


def _charted(
    features: ArrayLike, memory: ChartMemory, where: ArrayLike | None
) -> tuple[jax.Array, jax.Array]:
    """Checked features and their mask. A memory of only empty charts constrains no row."""
    rows = as_rows("features", features, columns=memory.means.shape[1])
    mask = as_mask(where, len(rows)) & jnp.any(memory.counts > 0)
    return clear_rows(rows, mask), mask


def _at_best_chart(values: jax.Array, scores: jax.Array) -> jax.Array:
    # Not `min`: its gradient looks for the equal entry, and is NaN if XLA recomputes the scores
    # with other rounding.
    return jnp.take_along_axis(values, scores.argmin(1, keepdims=True), axis=1)[:, 0]


def _limit_and_spread(quantiles: jax.Array, like: jax.Array) -> tuple[jax.Array, jax.Array]:
    median, limit = jax.lax.stop_gradient(jnp.asarray(quantiles, like.dtype)).T
    return limit, jnp.maximum(limit - median, 1e-3)
