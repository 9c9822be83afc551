"""The nearest class mean by angle, or SimpleCIL (Zhou et al., 2024)."""

from typing import Any

import jax
import numpy as np

from spma_jax._maths.rows import product, unit_rows
from spma_jax.incremental.methods.closed_form import ClosedFormSettings
from spma_jax.incremental.methods.prototypes import blank_means
from spma_jax.method import CurrentTask, Method, Query, Setup


class Ncm(Method):
    Settings = ClosedFormSettings

    def init_memory(self, setup: Setup) -> dict[str, Any]:
        return {"sums": blank_means(setup)}

    def end_task(self, task: CurrentTask) -> dict[str, Any]:
        sums = task.memory["sums"].astype(np.float64)
        np.add.at(sums, task.labels, task.features())
        return {"sums": sums}

    def scores(self, query: Query) -> jax.Array:
        return product(unit_rows(query.features), unit_rows(query.memory["sums"]).T)
