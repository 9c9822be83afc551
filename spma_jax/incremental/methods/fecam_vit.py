"""FeCAM as its authors run it on a pretrained ViT: unit features, and no Tukey transform."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from spma_jax._maths.blocks import map_in_blocks
from spma_jax._maths.rows import product, unit_rows
from spma_jax.incremental.methods.pooled import Pooled, with_rows
from spma_jax.incremental.methods.prototypes import blank_matrices, blank_means, unit
from spma_jax.method import CurrentTask, Method, Query, Setup


class FecamVit(Method):
    def init_memory(self, setup: Setup) -> dict[str, Any]:
        sums = {"unit_means": blank_means(setup), "counts": np.zeros(setup.num_classes, int)}
        # The whitenings follow from the covariances, but take too long to find for each batch.
        return sums | {"covariances": blank_matrices(setup), "whitenings": blank_matrices(setup)}

    def end_task(self, task: CurrentTask, balanced: bool = False) -> dict[str, Any]:
        memory = task.memory
        means, counts, covariances = (memory[n] for n in ("unit_means", "counts", "covariances"))
        for features, labels in task._chunks(means.shape[1]):
            for label in np.unique(labels):
                own = Pooled(np.float64(means[[label]]), counts[[label]], covariances[label])
                rows = unit(features[labels == label])
                own = with_rows(own, rows, np.zeros(len(rows), int))
                (means[label],), (counts[label],), covariances[label] = own
        if balanced:
            return with_borrowed_whitenings(memory)
        for label in np.flatnonzero(task.new_classes):
            memory["whitenings"][label] = _whitening(covariances[label].astype(float))
        return memory

    def scores(self, query: Query) -> jax.Array:
        features, memory = unit_rows(query.features), query.memory

        def distances(label: jax.Array) -> jax.Array:
            offsets = features - memory["unit_means"][label]
            return jnp.square(product(offsets, memory["whitenings"][label])).sum(1)

        values_each = features.size + features.shape[1] ** 2
        return -map_in_blocks(distances, len(memory["counts"]), values_each).T


def with_borrowed_whitenings(memory: dict[str, Any]) -> dict[str, Any]:
    """Returns the memory with each class measured as if it had d more rows of the pooled spread.

    A few rows span few directions, and in the others their class would seem far from everything.
    """
    counts, covariances = memory["counts"], memory["covariances"]
    whitenings, dim = np.zeros_like(covariances), covariances.shape[1]
    pooled = np.tensordot((counts / counts.sum()).astype(covariances.dtype), covariances, 1)
    for label in np.flatnonzero(counts):
        mixed = counts[label] * covariances[label].astype(float) + dim * pooled
        # The noise of its mean adds to every distance, and `lda` too allows for half of that.
        whitenings[label] = _whitening(mixed) * (1 + 1 / counts[label]) ** -0.25
    return memory | {"whitenings": whitenings}


def _whitening(covariance: np.ndarray) -> np.ndarray:
    """Under the shrunk covariance's correlation matrix, which does not depend on its divisor."""
    identity = np.eye(len(covariance))
    shrunk = covariance + (covariance.diagonal().mean() or 1) * identity
    spreads = np.sqrt(shrunk.diagonal())
    factor = np.linalg.cholesky(shrunk / np.outer(spreads, spreads))
    return scipy.linalg.solve_triangular(factor, identity, lower=True).T
