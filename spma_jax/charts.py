"""SPMA's chart memory: local low-rank Gaussians over a teacher's features."""

from collections.abc import Iterable
from typing import TypeGuard

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from spma_jax._maths import chart_fitting
from spma_jax._maths.chart_scoring import ChartMemory, chart_logits, measure
from spma_jax._maths.distances import distances
from spma_jax._maths.rows import as_labels, as_mask, as_rows
from spma_jax._maths.sharding import by_row_on_any_mesh, on_any_mesh, whole_batch

__all__ = ["ChartMemory", "build_chart_memory", "fit_charts", "select_anchors"]
__all__ += ["chart_probabilities", "chart_scores"]

_NO_ROWS = "`features` must hold at least one row, and only finite values"


def build_chart_memory(
    features: ArrayLike | Iterable[ArrayLike],
    *,
    num_charts: int = 8,
    rank: int = 8,
    eps: float | None = None,
    seed: int = 0,
    where: ArrayLike | None = None,
) -> ChartMemory:
    """Clusters a teacher's features by K-means, and fits a chart to each cluster.

    The clusters are the best of ten starts at minimising

        sum over rows z of |z - mean of z's cluster|^2.

    It runs on the host, and so not under `jit`. Batches are read once, into a temporary file in
    `TMPDIR`. If they hold more than 2^25 values, K-means runs on a random sample of that size,
    and the charts are then fitted to every row.

    Args:
      features: (..., n, d) teacher features, or any iterable of such batches.
      num_charts: K. With fewer distinct rows than that, the remaining charts are empty.
      rank: the most principal directions that a chart keeps.
      eps: as for `fit_charts`.
      seed: for the starts of K-means.
      where: (..., n) mask of the rows to fit. For batches, yield only the rows to keep.

    Returns:
      The memory of K charts.

    Examples:
      >>> batches = (jax.random.normal(jax.random.key(i), (50, 6)) for i in range(4))
      >>> memory = build_chart_memory(batches, num_charts=4, rank=3)
      >>> memory.bases.shape, int(memory.counts.sum())
      ((4, 6, 3), 200)

    References:
      SPMA, section 3.2.
    """
    _check_sizes(num_charts, rank)
    if _is_one_array(features):
        rows = _finite_rows(features, where)
        if not len(rows):
            raise ValueError(_NO_ROWS)
        return chart_fitting.cluster_and_fit(rows, num_charts, rank, eps, seed)
    if where is not None:
        raise ValueError("`where` needs one array. For batches, yield `batch[mask]` instead.")
    assert isinstance(features, Iterable)
    batches = (_finite_rows(batch, None) for batch in features)
    memory = chart_fitting.cluster_and_fit_batches(batches, num_charts, rank, eps, seed)
    if memory is None:
        raise ValueError(_NO_ROWS)
    return memory


@on_any_mesh
def fit_charts(
    features: ArrayLike,
    assignments: ArrayLike,
    *,
    num_charts: int,
    rank: int = 8,
    eps: float | None = None,
    where: ArrayLike | None = None,
    axis_name: str | None = None,
) -> ChartMemory:
    """Fits one chart to each cluster that you give. It passes no gradient.

    A chart is a Gaussian with its cluster's mean, and the covariance

        U diag(variances) U.T + noise I,

    where U and `variances` are the leading principal components, and `noise` is the mean variance
    in the other directions that the cluster's rows can span.

    Args:
      features: (..., n, d) teacher features.
      assignments: (..., n) cluster of each row, from 0. A row outside 0..K-1 is ignored.
      num_charts: K, static under `jit`. A chart with no rows is empty.
      rank: R, static under `jit`. A chart of m rows keeps min(R, m - 1, d) directions.
      eps: the least `noise`. By default it is the paper's 0.001. A chart of at most 2 (R + 1)
        rows, which are too few to measure their noise, then gets at least the variance that a
        feature has within all the charts.
      where: (..., n) mask of the rows to fit.
      axis_name: of the `pmap` or `shard_map` whose devices share the rows.

    Returns:
      The memory of K charts.

    Examples:
      >>> features = jnp.array([[0.0, 0], [2, 0], [9, 9]])
      >>> fit_charts(features, jnp.array([0, 0, 1]), num_charts=2, rank=1).means.tolist()
      [[1.0, 0.0], [9.0, 9.0]]

    References:
      SPMA, section 3.2.
    """
    rows = jax.lax.stop_gradient(as_rows("features", features))
    clusters = as_labels("assignments", assignments, rows.shape[:-1])
    _check_sizes(num_charts, rank)
    mask = as_mask(where, clusters.shape) & (clusters >= 0) & (clusters < num_charts)
    mask, rows, clusters = whole_batch(axis_name, mask, rows, clusters)
    return chart_fitting.fit(rows, jnp.where(mask, clusters, num_charts), num_charts, rank, eps)


def select_anchors(
    features: ArrayLike, memory: ChartMemory, *, budget: int, where: ArrayLike | None = None
) -> np.ndarray:
    """Chooses the old examples to replay, from every chart. It runs on the host.

    Each row belongs to the chart with the nearest mean. Of K charts, one that has m of the n rows
    keeps the

        1 + (budget - K) m / n

    rows nearest its mean. Rounding is made up in one pass that skips full charts, so the set can
    fall short of `budget` when several charts are tiny. So it can if the clusters given to
    `fit_charts` were not by nearest mean.

    Args:
      features: (..., n, d) teacher features of the candidates.
      memory: the charts.
      budget: how many rows to choose. With n or more, it gives every row.
      where: (..., n) mask of the rows to choose from.

    Returns:
      The sorted indices of the chosen rows, with the leading axes flattened.

    Examples:
      >>> features = jnp.array([[0.0], [1], [2], [10], [11], [12]])
      >>> select_anchors(features, build_chart_memory(features, num_charts=2), budget=2).tolist()
      [1, 4]

    References:
      The replay set B_anc of SPMA, equation 2, as the authors' code chooses it.
    """
    memory = jax.device_get(memory)
    rows, mask = _on_host(features, where, memory.means.shape[1])
    if budget < 0:
        raise ValueError(f"`budget` must not be negative, got {budget}")
    candidates = np.flatnonzero(mask)
    if budget >= len(candidates):
        return candidates
    to_means = np.asarray(_distances_to_means(rows[candidates], memory.means)).T
    to_means = np.where(memory.counts > 0, to_means, np.inf)
    used, charts, sizes = np.unique(to_means.argmin(1), return_inverse=True, return_counts=True)
    # Clusters given to `fit_charts` need not be by nearest mean, so prefer their own sizes.
    fitted_sizes = np.asarray(memory.counts)[used]
    slots = _share_slots(fitted_sizes if fitted_sizes.sum() == len(charts) else sizes, budget)
    order = np.lexsort((to_means.min(1), charts))
    rank_in_chart = np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    chosen = order[rank_in_chart < np.repeat(slots, sizes)]
    return candidates[np.sort(chosen)]


@by_row_on_any_mesh
def chart_scores(features: ArrayLike, memory: ChartMemory) -> jax.Array:
    """Returns how badly each feature fits each chart.

        s_k(z) = ((z - mean_k) S_k^-1 (z - mean_k).T + log det S_k) / d

    Args:
      features: (..., n, d).
      memory: K charts, with the covariances S_k. It gets no gradient.

    Returns:
      (..., n, K) scores. Lower is a better fit, and an empty chart scores infinity.

    Examples:
      >>> memory = fit_charts(jnp.array([[0.0], [2], [8], [10]]), jnp.arange(4) // 2, num_charts=2)
      >>> chart_scores(jnp.array([[1.0], [7]]), memory).argmin(1).tolist()
      [0, 1]

    References:
      SPMA, section 3.2, the equation for s_k.
    """
    return measure(as_rows("features", features, columns=memory.means.shape[1]), memory).scores


@by_row_on_any_mesh
def chart_probabilities(
    features: ArrayLike, memory: ChartMemory, *, temperature: float = 1.5
) -> jax.Array:
    """Returns the soft assignment of each feature to the charts.

        p(z) = softmax(-chart_scores(z) / temperature)

    Args:
      features: (..., n, d).
      memory: K charts. It gets no gradient.
      temperature: higher makes the assignment softer.

    Returns:
      (..., n, K) probabilities. An empty chart gets 0.

    Examples:
      >>> memory = fit_charts(jnp.array([[0.0], [2], [8], [10]]), jnp.arange(4) // 2, num_charts=2)
      >>> chart_probabilities(jnp.array([[5.0]]), memory).round(3).tolist()
      [[0.5, 0.5]]

    References:
      SPMA, section 3.2, the equation for p_k.
    """
    rows = as_rows("features", features, columns=memory.means.shape[1])
    return jnp.where(memory.counts > 0, jax.nn.softmax(chart_logits(rows, memory, temperature)), 0)


def _check_sizes(num_charts: int, rank: int) -> None:
    chex.assert_scalar_positive(num_charts, custom_message="`num_charts` must be positive")
    chex.assert_scalar_non_negative(rank, custom_message="`rank` must not be negative")


def _is_one_array(features: object) -> TypeGuard[ArrayLike]:
    if isinstance(features, list | tuple):  # of rows, or of batches
        return not features or np.ndim(features[0]) < 2
    return hasattr(features, "__array__") or not isinstance(features, Iterable)


def _on_host(
    features: ArrayLike, where: ArrayLike | None, columns: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the checked rows as an (n, d) NumPy matrix, and their mask."""
    rows = np.asarray(as_rows("features", features, columns=columns))
    return rows.reshape(-1, rows.shape[-1]), np.asarray(as_mask(where, rows.shape[:-1])).ravel()


def _finite_rows(features: ArrayLike, where: ArrayLike | None) -> np.ndarray:
    rows, mask = _on_host(features, where)
    rows = rows if mask.all() else rows[mask]
    if not np.isfinite(rows).all():
        raise ValueError(_NO_ROWS)
    return rows


@jax.jit
def _distances_to_means(rows: jax.Array, means: jax.Array) -> jax.Array:
    return jax.lax.map(lambda mean: distances(mean, rows), means)


def _share_slots(sizes: np.ndarray, budget: int) -> np.ndarray:
    if budget < len(sizes):
        return (np.arange(len(sizes)) < budget).astype(int)
    shares, remainders = np.divmod((budget - len(sizes)) * sizes, sizes.sum())
    slots = 1 + shares
    queue = np.argsort(-remainders, kind="stable")
    slots[queue[(slots < sizes)[queue]][: budget - slots.sum()]] += 1
    return slots
