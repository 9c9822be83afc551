"""The nearest class mean, or SimpleCIL (Zhou et al., 2024)."""

from typing import NamedTuple

import chex
import jax
import numpy as np

from spma_jax import heads
from spma_jax.method import Query, Setup
from spma_jax.methods._shared.closed_form import ClosedForm, mean_cosines, uncounted
from spma_jax.methods._shared.prototypes import blank_means


class Totals(NamedTuple):
    sums: chex.Array
    counts: chex.Array | None  # only if `balanced`


class Ncm(ClosedForm[Totals]):
    """Picks the class whose mean feature has the smallest angle with the example's.

    Paper:
      Zhou et al., 2024 (SimpleCIL).

    Stores:
      Class means: Cd.

    Example:
      model = spma_jax.fit(Ncm(), x, y).update(x_new, y_new)
    """

    class Settings(ClosedForm.Settings):
        balanced: bool = True  # Rejects a small class's examples no sooner than a large one's.

    settings: Settings

    def init_memory(self, setup: Setup) -> Totals:
        counts = np.zeros(setup.num_classes) if self.settings.balanced else None
        return Totals(blank_means(setup), counts)

    def stored_sums(self, memory: Totals) -> heads.Sums:
        if memory.counts is None:
            return uncounted(memory.sums)
        counts = np.float64(memory.counts)
        means = memory.sums / np.where(counts > 0, counts, 1)[:, None]
        return heads.Sums(counts, np.zeros(means.shape[1]), means, None)

    def with_sums(self, memory: Totals, sums: heads.Sums) -> Totals:
        counts = None if memory.counts is None else sums.counts
        return Totals(sums.counts[:, None] * sums.means, counts)

    def scores(self, query: Query[Totals]) -> jax.Array:
        return heads.scores(heads.Cosine(query.memory.sums, True), query.features)

    def familiarity(self, query: Query[Totals]) -> jax.Array:
        sums, counts = query.memory
        counts = sums.any(1) if counts is None else counts
        return mean_cosines(query.features, sums, counts, self.settings.balanced)
