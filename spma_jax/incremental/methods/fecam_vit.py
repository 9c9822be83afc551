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

    def end_task(self, task: CurrentTask) -> dict[str, Any]:
        memory = task.memory
        means, counts, covariances = (memory[n] for n in ("unit_means", "counts", "covariances"))
        for features, labels in task._chunks(means.shape[1]):
            for label in np.unique(labels):
                own = Pooled(np.float64(means[[label]]), counts[[label]], covariances[label])
                rows = unit(features[labels == label])
                own = with_rows(own, rows, np.zeros(len(rows), int))
                (means[label],), (counts[label],), covariances[label] = own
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


def _whitening(covariance: np.ndarray) -> np.ndarray:
    """Under the shrunk covariance's correlation matrix, which does not depend on its divisor."""
    identity = np.eye(len(covariance))
    shrunk = covariance + (covariance.diagonal().mean() or 1) * identity
    spreads = np.sqrt(shrunk.diagonal())
    factor = np.linalg.cholesky(shrunk / np.outer(spreads, spreads))
    return scipy.linalg.solve_triangular(factor, identity, lower=True).T
