"""SPMA's chart memory: local low-rank Gaussians over a teacher's features.

>>> features = jax.random.normal(jax.random.key(0), (200, 16))
>>> memory = build_chart_memory(features, num_charts=4, rank=3)
>>> chart_probabilities(features, memory).shape
(200, 4)
>>> select_anchors(features, memory, budget=32).shape
(32,)
"""

import dataclasses
import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from spma_jax._chart_geometry import ChartMemory, chart_logits, measure
from spma_jax._rows import as_mask, as_rows, centre_rows, clear_rows, distances

__all__ = [
    "ChartMemory",
    "build_chart_memory",
    "chart_probabilities",
    "chart_scores",
    "fit_charts",
    "select_anchors",
]


def fit_charts(
    features: ArrayLike,
    assignments: ArrayLike,
    *,
    num_charts: int,
    rank: int = 8,
    eps: float = 1e-3,
    where: ArrayLike | None = None,
) -> ChartMemory:
    """Fits one chart to each given cluster (SPMA, section 3.2). Passes no gradient.

    Args:
      features: (n, d) teacher features.
      assignments: (n,) integer cluster of each row. Rows outside 0..num_charts-1 are ignored.
      num_charts: K, static under jit. A chart with no rows is empty.
      rank: R, static under jit. A chart of m rows keeps min(R, m - 1, d) directions.
      eps: floor on the variance off a chart.
      where: (n,) mask of the rows to fit.
    """
    rows = jax.lax.stop_gradient(as_rows("features", features))
    clusters = jnp.asarray(assignments)
    chex.assert_shape(clusters, (len(rows),), custom_message="`assignments` must be (n,)")
    chex.assert_type(clusters, int, custom_message="`assignments` must be integers")
    chex.assert_scalar_positive(num_charts, custom_message="`num_charts` must be positive")
    chex.assert_scalar_non_negative(rank, custom_message="`rank` must not be negative")
    members = (clusters == jnp.arange(num_charts)[:, None]) & as_mask(where, len(rows))
    return _fit_members(rows, members, rank, eps)


def _fit_members(rows: jax.Array, members: jax.Array, rank: int, eps: float) -> ChartMemory:
    dim = rows.shape[1]
    counts = members.sum(1)
    ranks = jnp.clip(counts - 1, 0, min(rank, dim))
    centred, means = jax.vmap(centre_rows, in_axes=(None, 0))(rows, members)
    _, singular_values, directions = jnp.linalg.svd(centred, full_matrices=False)
    spectrum = jnp.square(singular_values) / jnp.maximum(counts - 1, 1)[:, None]
    # Padding gives even a tiny batch `rank` columns.
    spectrum = jnp.pad(spectrum, ((0, 0), (0, rank)))
    directions = jnp.pad(directions, ((0, 0), (0, rank), (0, 0)))
    kept = jnp.arange(spectrum.shape[1]) < ranks[:, None]
    noise = spectrum.sum(1, where=~kept) / jnp.maximum(jnp.minimum(counts, dim) - ranks, 1)

    unset = jnp.zeros((len(members), 2), rows.dtype)
    memory = ChartMemory(
        means=means,
        bases=(directions * kept[:, :, None])[:, :rank].mT,
        variances=(spectrum * kept)[:, :rank],
        noise_variances=jnp.maximum(noise, eps),
        ranks=ranks,
        counts=counts,
        tangent_quantiles=unset,
        normal_quantiles=unset,
        score_quantiles=unset[0],
    )
    fitted = members.any(0)
    fit = measure(clear_rows(rows, fitted), memory)
    return dataclasses.replace(
        memory,
        tangent_quantiles=jax.vmap(_median_and_95th)(fit.tangent.T, members),
        normal_quantiles=jax.vmap(_median_and_95th)(fit.normal.T, members),
        score_quantiles=_median_and_95th(fit.scores.min(1), fitted),
    )


def _median_and_95th(values: jax.Array, mask: jax.Array) -> jax.Array:
    levels = jnp.array([0.5, 0.95], values.dtype)
    return jnp.where(mask.any(), jnp.nanquantile(jnp.where(mask, values, jnp.nan), levels), 0)


def build_chart_memory(
    features: ArrayLike,
    *,
    num_charts: int = 8,
    rank: int = 8,
    seed: int = 0,
    where: ArrayLike | None = None,
) -> ChartMemory:
    """Clusters (n, d) features by K-means, best of 10 starts, then calls `fit_charts`.

    Runs on the host, so not under jit. With fewer distinct rows than `num_charts`, the
    remaining charts are empty.
    """
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    rows = np.asarray(as_rows("features", features))
    rows = rows[np.asarray(as_mask(where, len(rows)))]
    if not len(rows) or not np.isfinite(rows).all():
        raise ValueError("`features` must hold at least one row, and only finite values")
    chex.assert_scalar_positive(num_charts, custom_message="`num_charts` must be positive")
    # tol=0 runs until every row is nearest to its own mean, as `select_anchors` assumes.
    kmeans = KMeans(min(num_charts, len(rows)), n_init=10, tol=0, random_state=seed)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        assignments = kmeans.fit_predict(rows.astype(np.float64))
    fit = jax.jit(fit_charts, static_argnames=("num_charts", "rank"))
    return fit(rows, assignments, num_charts=num_charts, rank=rank)


def select_anchors(
    features: ArrayLike, memory: ChartMemory, *, budget: int, where: ArrayLike | None = None
) -> np.ndarray:
    """Returns the sorted row indices of a replay set stratified by chart. Not for jit.

    Each of the (n, d) rows belongs to the chart with the nearest mean. A chart gets one slot
    plus a share of the rest by its size, and fills them with the rows nearest its mean.
    Rounding is made up in one pass that skips full charts, so when several charts are tiny
    the set can fall short of `budget`. So it can if the clusters given to `fit_charts` were not
    by nearest mean. A budget of n or more gives every row.
    """
    rows = as_rows("features", features, columns=memory.means.shape[1])
    if budget < 0:
        raise ValueError(f"`budget` must not be negative, got {budget}")
    candidates = np.flatnonzero(as_mask(where, len(rows)))
    if budget >= len(candidates):
        return candidates
    to_means = np.where(memory.counts > 0, distances(rows[candidates], memory.means), np.inf)
    used, charts, sizes = np.unique(to_means.argmin(1), return_inverse=True, return_counts=True)
    # Clusters given to `fit_charts` need not be by nearest mean, so prefer their own sizes.
    fitted_sizes = np.asarray(memory.counts)[used]
    slots = _share_slots(fitted_sizes if fitted_sizes.sum() == len(charts) else sizes, budget)
    order = np.lexsort((to_means.min(1), charts))
    place_in_chart = np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    chosen = order[place_in_chart < np.repeat(slots, sizes)]
    return candidates[np.sort(chosen)]


def _share_slots(sizes: np.ndarray, budget: int) -> np.ndarray:
    if budget < len(sizes):
        return (np.arange(len(sizes)) < budget).astype(int)
    shares, remainders = np.divmod((budget - len(sizes)) * sizes, sizes.sum())
    slots = 1 + shares
    queue = np.argsort(-remainders, kind="stable")
    slots[queue[(slots < sizes)[queue]][: budget - slots.sum()]] += 1
    return slots


def chart_scores(features: ArrayLike, memory: ChartMemory) -> jax.Array:
    """The paper's score Q / d of (n, d) features under each chart, shaped (n, K).

    Lower is a better fit, and an empty chart scores infinity.
    """
    return measure(as_rows("features", features, columns=memory.means.shape[1]), memory).scores


def chart_probabilities(
    features: ArrayLike, memory: ChartMemory, *, temperature: float = 1.5
) -> jax.Array:
    """Soft assignments softmax(-score / temperature), (n, K). An empty chart gets 0."""
    rows = as_rows("features", features, columns=memory.means.shape[1])
    return jnp.where(memory.counts > 0, jax.nn.softmax(chart_logits(rows, memory, temperature)), 0)
