"""The nearest class mean by angle, or SimpleCIL (Zhou et al., 2024)."""

from typing import Any

import jax
import numpy as np

from spma_jax._maths.rows import product, unit_rows
from spma_jax.incremental.methods.closed_form import ClosedFormSettings, mean_cosines
from spma_jax.incremental.methods.prototypes import blank_means
from spma_jax.method import CurrentTask, Method, Query, Setup


class Ncm(Method):
    class Settings(ClosedFormSettings):
        balanced: bool = True  # Rejects a small class's examples no sooner than a large one's.

    def init_memory(self, setup: Setup) -> dict[str, Any]:
        counts = {"counts": np.zeros(setup.num_classes, int)} if self.settings.balanced else {}
        return {"sums": blank_means(setup)} | counts

    def end_task(self, task: CurrentTask) -> dict[str, Any]:
        sums = task.memory["sums"].astype(np.float64)
        for rows, labels in task._chunks(sums.shape[1]):
            np.add.at(sums, labels, rows)
        if self.settings.balanced:
            np.add.at(task.memory["counts"], task.labels, 1)
        return task.memory | {"sums": sums}

    def scores(self, query: Query) -> jax.Array:
        return product(unit_rows(query.features), unit_rows(query.memory["sums"]).T)

    def _familiarity(self, query: Query) -> jax.Array:
        sums = query.memory["sums"]
        counts = query.memory.get("counts", sums.any(1))
        return mean_cosines(query.features, sums, counts, self.settings.balanced)
