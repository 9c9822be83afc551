"""The nearest class mean, or SimpleCIL (Zhou et al., 2024)."""

from typing import NamedTuple

import chex
import jax
import numpy as np

from spma_jax._maths.rows import product, unit_rows
from spma_jax.method import CurrentTask, Query, Setup
from spma_jax.methods._shared.closed_form import ClosedForm, mean_cosines
from spma_jax.methods._shared.prototypes import blank_means


class Sums(NamedTuple):
    sums: chex.Array
    counts: chex.Array | None  # only if `balanced`


class Ncm(ClosedForm[Sums]):
    """Picks the class whose mean feature has the smallest angle with the example's.

    Example:
      model = spma_jax.fit(Ncm(), x, y).update(x_new, y_new)
    """

    class Settings(ClosedForm.Settings):
        balanced: bool = True  # Rejects a small class's examples no sooner than a large one's.

    settings: Settings

    def init_memory(self, setup: Setup) -> Sums:
        counts = np.zeros(setup.num_classes, int) if self.settings.balanced else None
        return Sums(blank_means(setup), counts)

    def end_task(self, task: CurrentTask[Sums]) -> Sums:
        sums, counts = task.memory.sums.astype(np.float64), task.memory.counts
        for rows, labels in task.chunks(sums.shape[1]):
            np.add.at(sums, labels, rows)
        if counts is not None:
            np.add.at(counts, task.labels, 1)
        return Sums(sums, counts)

    def scores(self, query: Query[Sums]) -> jax.Array:
        return product(unit_rows(query.features), unit_rows(query.memory.sums).T)

    def familiarity(self, query: Query[Sums]) -> jax.Array:
        sums, counts = query.memory
        counts = sums.any(1) if counts is None else counts
        return mean_cosines(query.features, sums, counts, self.settings.balanced)
