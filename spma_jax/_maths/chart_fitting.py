"""Fits charts to clusters of rows, which may come at once or in batches."""

import functools
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from spma_jax._maths import kmeans
from spma_jax._maths.blocks import map_in_blocks, summarise_groups
from spma_jax._maths.chart_scoring import ChartMemory, measure
from spma_jax._maths.rows import centre_rows

_LEAST_NOISE = 1e-3
_FEW_ROWS, _MOST_BLOCK_ROWS = 1024, 8192
_MEASURED_VALUES = 2**19  # of the rows that meet each chart in turn, and should stay in the cache
_CLUSTERED_VALUES, _CHUNK_VALUES = 2**25, 2**23


class _Scatter(NamedTuple):
    """A cluster's scatter matrix, kept as a factor F since F.T @ F rounds small variances away."""

    counts: jax.Array
    means: jax.Array
    factors: jax.Array  # F


@functools.partial(jax.jit, static_argnames=("num_charts", "rank"))
def fit(
    rows: jax.Array, clusters: jax.Array, num_charts: int, rank: int, eps: float | None
) -> ChartMemory:
    """Fits a chart to each cluster of (n, d) rows. A row in cluster `num_charts` is left out."""
    memory = _charts(_scatters(rows, clusters, num_charts), rank, eps)
    return _with_quantiles(memory, clusters, _row_fits(rows, clusters, memory))


def cluster_and_fit(
    rows: np.ndarray, num_charts: int, rank: int, eps: float | None, seed: int
) -> ChartMemory:
    return fit(rows, kmeans.cluster(rows, num_charts, seed), num_charts, rank, eps)


def cluster_and_fit_batches(
    batches: Iterable[np.ndarray], num_charts: int, rank: int, eps: float | None, seed: int
) -> ChartMemory | None:
    """Runs `cluster_and_fit` on batches, through a temporary file. Returns None for no rows."""
    with tempfile.TemporaryFile() as file:
        count = 0
        for batch in batches:
            if not count:
                dim, dtype = batch.shape[1], batch.dtype
            elif batch.shape[1] != dim:
                raise ValueError(f"`features` has batches of {dim} and {batch.shape[1]} columns")
            file.write(batch.astype(dtype, copy=False).tobytes())
            count += len(batch)
        if not count:
            return None
        chunk_rows = max(_CHUNK_VALUES // dim, 2 * max(dim, _FEW_ROWS))

        def chunks() -> Iterator[np.ndarray]:
            file.seek(0)
            while content := file.read(chunk_rows * dim * dtype.itemsize):
                yield np.frombuffer(content, dtype).reshape(-1, dim)

        if count * dim <= _CLUSTERED_VALUES:
            return cluster_and_fit(np.concatenate(list(chunks())), num_charts, rank, eps, seed)
        is_drawn = np.random.RandomState(seed).permutation(count) < _CLUSTERED_VALUES // dim
        parts = zip(chunks(), np.split(is_drawn, range(chunk_rows, count, chunk_rows)), strict=True)
        sample = np.concatenate([chunk[drawn] for chunk, drawn in parts])
        found = kmeans.cluster(sample, num_charts, seed)
        centres = np.stack([sample[found == k].mean(0, np.float64) for k in np.unique(found)])
        return _fit_chunks(chunks, centres, num_charts, rank, eps)


def _fit_chunks(
    chunks: Callable[[], Iterator[np.ndarray]],
    centres: np.ndarray,
    num_charts: int,
    rank: int,
    eps: float | None,
) -> ChartMemory:
    clusters = [kmeans.nearest(chunk, centres) for chunk in chunks()]

    def padded_chunks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for chunk, found in zip(chunks(), clusters, strict=True):
            padding = (0, len(clusters[0]) - len(found))
            rows = np.pad(chunk, (padding, (0, 0)))
            yield rows, np.pad(found, padding, constant_values=num_charts)

    # Waiting for each chunk keeps the next ones out of memory.
    scatters = (jax.block_until_ready(_scatters(*chunk, num_charts)) for chunk in padded_chunks())
    memory = _charts(functools.reduce(_merged_charts, scatters), rank, eps)
    fits = np.concatenate([np.asarray(_row_fits(*chunk, memory)) for chunk in padded_chunks()])
    every_cluster = np.concatenate(clusters)
    return _with_quantiles(memory, every_cluster, fits[: len(every_cluster)])


@functools.partial(jax.jit, static_argnames="num_charts")
def _scatters(rows: jax.Array, clusters: jax.Array, num_charts: int) -> _Scatter:
    count, dim = rows.shape
    if count <= max(dim, _FEW_ROWS):
        return jax.vmap(lambda k: _scatter(rows, clusters == k))(jnp.arange(num_charts))
    # A little over the mean size, so that most clusters take one block.
    block_rows = max(min(5 * count // (4 * num_charts), _MOST_BLOCK_ROWS), dim)
    return summarise_groups(rows, clusters, num_charts, block_rows, _square_scatter, _merged)


def _scatter(rows: jax.Array, mask: jax.Array) -> _Scatter:
    centred, mean = centre_rows(rows, mask)
    return _Scatter(mask.sum(), mean, centred)


def _square_scatter(rows: jax.Array, mask: jax.Array) -> _Scatter:
    scatter = _scatter(rows, mask)
    return scatter._replace(factors=jnp.linalg.qr(scatter.factors, mode="r"))


def _merged(a: _Scatter, b: _Scatter) -> _Scatter:
    def both() -> _Scatter:
        count, offset = a.counts + b.counts, b.means - a.means
        share = b.counts.astype(offset.dtype) / count
        stacked = jnp.vstack([a.factors, b.factors, jnp.sqrt(a.counts * share) * offset])
        return _Scatter(count, a.means + share * offset, jnp.linalg.qr(stacked, mode="r"))

    return jax.lax.cond(a.counts == 0, lambda: b, both)


@jax.jit
def _merged_charts(a: _Scatter, b: _Scatter) -> _Scatter:
    return jax.lax.map(lambda pair: _merged(*pair), (a, b))


@functools.partial(jax.jit, static_argnames="rank")
def _charts(scatters: _Scatter, rank: int, eps: float | None) -> ChartMemory:
    """Returns the chart memory of the clusters, with its quantiles still zero."""

    def chart(scatter: _Scatter) -> tuple[jax.Array, ...]:
        count, mean, factor = scatter
        own_rank = jnp.clip(count - 1, 0, min(rank, len(mean)))
        _, singular_values, directions = jnp.linalg.svd(factor, full_matrices=False)
        # Padding gives even a tiny batch `rank` columns.
        spectrum = jnp.pad(jnp.square(singular_values) / jnp.maximum(count - 1, 1), (0, rank))
        directions = jnp.pad(directions, ((0, rank), (0, 0)))
        kept = jnp.arange(len(spectrum)) < own_rank
        noise = spectrum.sum(where=~kept) / jnp.maximum(jnp.minimum(count, len(mean)) - own_rank, 1)
        basis, variances = (directions * kept[:, None])[:rank].T, (spectrum * kept)[:rank]
        return mean, basis, variances, noise, own_rank, count

    unset = jnp.zeros((len(scatters.counts), 2), scatters.means.dtype)
    memory = ChartMemory._make([*jax.lax.map(chart, scatters), unset, unset, unset[0]])
    least = _least_noise(scatters, rank) if eps is None else eps
    return memory._replace(noise_variances=jnp.maximum(memory.noise_variances, least))


def _least_noise(scatters: _Scatter, rank: int) -> jax.Array:
    """Returns each chart's noise floor: for one with few rows, a feature's usual variance.

    The directions of such a chart absorb nearly all of its rows' spread. What they leave says
    nothing of the noise, and the least drift off them would score as enormous.
    """
    counts, dim = scatters.counts.astype(scatters.means.dtype), scatters.means.shape[1]
    rows = jnp.maximum(counts.sum(), 1)
    centre = (counts[:, None] * scatters.means).sum(0) / rows
    within = jnp.square(scatters.factors).sum()
    between = (counts[:, None] * jnp.square(scatters.means - centre)).sum()
    # Each chart's mean uses up one row, for which the variance of all rows stands in. So the
    # estimate holds down to one row a chart.
    variance = (within + (counts > 0).sum() * (within + between) / rows) / (rows * dim)
    has_few_rows = counts <= 2 * (min(rank, dim) + 1)
    return jnp.maximum(jnp.where(has_few_rows, variance, 0), _LEAST_NOISE)


@jax.jit
def _row_fits(rows: jax.Array, clusters: jax.Array, memory: ChartMemory) -> jax.Array:
    """Returns each row's length along its own chart and off it, and its best score, as (n, 3)."""

    def fits(block: jax.Array) -> jax.Array:
        found, own = measure(rows[block], memory), (jnp.arange(len(block)), clusters[block])
        return jnp.stack([found.tangent[own], found.normal[own], found.scores.min(1)], axis=1)

    count, size = len(rows), min(len(rows), max(_MEASURED_VALUES // rows.shape[1], 1))
    blocks = jnp.arange(-(-count // size) * size).reshape(-1, size) % count
    return jax.lax.map(fits, blocks).reshape(-1, 3)[:count]


@jax.jit
def _with_quantiles(memory: ChartMemory, clusters: jax.Array, fits: jax.Array) -> ChartMemory:
    def quantiles(column: int, mask: jax.Array) -> jax.Array:
        values = jnp.where(mask, fits[:, column], jnp.nan)
        levels = jnp.array([0.5, 0.95], fits.dtype)
        return jnp.where(mask.any(), jnp.nanquantile(values, levels), 0)

    def by_chart(column: int) -> jax.Array:
        return map_in_blocks(lambda k: quantiles(column, clusters == k), num_charts, len(fits))

    num_charts = len(memory.counts)
    return memory._replace(
        tangent_quantiles=by_chart(0),
        normal_quantiles=by_chart(1),
        score_quantiles=quantiles(2, clusters < num_charts),
    )
