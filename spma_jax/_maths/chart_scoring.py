"""The chart memory, and how a feature is measured against it."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from spma_jax._maths.blocks import map_in_blocks
from spma_jax._maths.rows import product


class ChartMemory(NamedTuple):
    """K local low-rank Gaussians over d-dimensional features (SPMA, section 3.2). A pytree.

    Chart k has the covariance `U diag(variances[k]) U.T + noise_variances[k] I`, with
    `U = bases[k]`.

    Attributes:
      means: (K, d).
      bases: (K, d, R) principal directions. Columns past a chart's rank are zero.
      variances: (K, R) along those directions.
      noise_variances: (K,) in every direction.
      ranks: (K,) how many directions each chart has.
      counts: (K,) how many rows each was fitted to. 0 marks an empty chart.
      tangent_quantiles: (K, 2) median and 95th percentile of its rows' distance along a chart.
      normal_quantiles: (K, 2) the same of their distance off it.
      score_quantiles: (2,) the same of every row's best score.
    """

    means: jax.Array
    bases: jax.Array
    variances: jax.Array
    noise_variances: jax.Array
    ranks: jax.Array
    counts: jax.Array
    tangent_quantiles: jax.Array
    normal_quantiles: jax.Array
    score_quantiles: jax.Array


# Flax serializes a named tuple unasked. This lets `dataclasses.replace` take it too.
dataclasses.dataclass(ChartMemory, init=False, repr=False, eq=False)
jax.export.register_namedtuple_serialization(ChartMemory, serialized_name="spma_jax.ChartMemory")


class ChartFit(NamedTuple):
    """How well each row fits each of K charts. Every field is (..., K)."""

    scores: jax.Array  # the paper's s_k; infinite for an empty chart
    tangent: jax.Array  # squared Mahalanobis length along the chart, per direction
    normal: jax.Array  # squared Mahalanobis length off the chart, per dimension


@jax.jit
def measure(features: jax.Array, memory: ChartMemory) -> ChartFit:
    """Measures (..., d) features against every chart. The memory gets no gradient."""
    memory = jax.lax.stop_gradient(memory)
    means, bases, variances, noise = (field.astype(features.dtype) for field in memory[:4])
    num_charts, dim, max_rank = bases.shape
    spread = variances + noise[:, None]

    def squared_lengths(chart: jax.Array) -> tuple[jax.Array, jax.Array]:
        offsets = features - means[chart]
        coordinates = product(offsets, bases[chart])
        residuals = offsets - product(coordinates, bases[chart].T)
        along = jnp.sum(jnp.square(coordinates) / spread[chart], axis=-1)
        return along, jnp.sum(jnp.square(residuals), axis=-1) / noise[chart]

    by_chart = map_in_blocks(squared_lengths, num_charts, features.size)
    along, off = (jnp.moveaxis(lengths, 0, -1) for lengths in by_chart)
    # A padded column has variance 0, so it contributes log(noise) like any other direction.
    log_det = jnp.log(spread).sum(-1) + (dim - max_rank) * jnp.log(noise)
    scores = jnp.where(memory.counts > 0, (along + off + log_det) / dim, jnp.inf)
    return ChartFit(scores, along / jnp.maximum(memory.ranks, 1), off / dim)


def chart_logits(features: jax.Array, memory: ChartMemory, temperature: float) -> jax.Array:
    """Returns the soft assignment's logits. An empty chart's is finite, but softmax gives it 0."""
    logits = -measure(features, memory).scores / temperature
    return jnp.where(memory.counts > 0, logits, jnp.finfo(logits.dtype).min / 2)
