"""The chart memory and how a feature is measured against it."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from spma_jax._rows import HIGHEST


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ChartMemory:
    """K local low-rank Gaussians over d-dimensional features. A pytree.

    Chart k has covariance `U diag(variances[k]) U.T + noise_variances[k] I`, with
    `U = bases[k]`. The quantiles are the (median, 95th percentile) over the fitted rows.
    """

    means: jax.Array  # (K, d)
    bases: jax.Array  # (K, d, R); columns past a chart's rank are zero
    variances: jax.Array  # (K, R); likewise
    noise_variances: jax.Array  # (K,)
    ranks: jax.Array  # (K,)
    counts: jax.Array  # (K,); 0 marks an empty chart
    tangent_quantiles: jax.Array  # (K, 2), over each chart's own rows
    normal_quantiles: jax.Array  # (K, 2), likewise
    score_quantiles: jax.Array  # (2,), of each row's best score


class ChartFit(NamedTuple):
    """How well each of n rows fits each of K charts. Every field is (n, K)."""

    scores: jax.Array  # the paper's Q / d; infinite for an empty chart
    tangent: jax.Array  # squared Mahalanobis length along the chart, per direction
    normal: jax.Array  # squared Mahalanobis length off the chart, per dimension


def measure(features: jax.Array, memory: ChartMemory) -> ChartFit:
    """Measures (n, d) features against every chart. The memory gets no gradient."""
    memory = jax.lax.stop_gradient(memory)
    means, bases, variances, noise = (
        jnp.asarray(field, features.dtype)
        for field in (memory.means, memory.bases, memory.variances, memory.noise_variances)
    )
    dim, max_rank = bases.shape[1:]
    offsets = features[:, None, :] - means
    coordinates = jnp.einsum("nkd,kdr->nkr", offsets, bases, precision=HIGHEST)
    residuals = offsets - jnp.einsum("nkr,kdr->nkd", coordinates, bases, precision=HIGHEST)
    spread = variances + noise[:, None]
    along = jnp.sum(jnp.square(coordinates) / spread, axis=-1)
    off = jnp.sum(jnp.square(residuals), axis=-1) / noise
    # A padded column has variance 0, so it contributes log(noise) like any other direction.
    log_det = jnp.log(spread).sum(-1) + (dim - max_rank) * jnp.log(noise)
    scores = jnp.where(memory.counts > 0, (along + off + log_det) / dim, jnp.inf)
    return ChartFit(scores, along / jnp.maximum(memory.ranks, 1), off / dim)


def chart_logits(features: jax.Array, memory: ChartMemory, temperature: float) -> jax.Array:
    """Logits of the soft assignment. An empty chart's is finite, but underflows in softmax."""
    logits = -measure(features, memory).scores / temperature
    return jnp.where(memory.counts > 0, logits, jnp.finfo(logits.dtype).min / 2)
