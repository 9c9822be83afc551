"""RanPAC (McDonnell et al., 2023): ridge regression on a wide random layer."""

from typing import Any

import jax
import numpy as np

from spma_jax._maths.rows import product
from spma_jax.config.fields import Count
from spma_jax.incremental.methods.closed_form import linear_scores
from spma_jax.incremental.methods.ridge import Ridge, blank_sums
from spma_jax.method import CurrentTask, Query, Setup


class Ranpac(Ridge):
    class Settings(Ridge.Settings):
        width: Count = 10_000  # Of the random layer. The model stores its square, in float32.

        fixed_fields = ("width",)

    def init_memory(self, setup: Setup) -> dict[str, Any]:
        projection = np.zeros((setup.feature_dim, self.settings.width), np.float32)
        return blank_sums(setup.num_classes, self.settings.width) | {"projection": projection}

    def end_task(self, task: CurrentTask) -> dict[str, Any]:
        projection = task.memory["projection"]
        if not task.old_classes.any():
            projection[:] = task.rng.standard_normal(projection.shape)
        return self.with_rows(task, np.maximum(task.features() @ projection, 0))

    def scores(self, query: Query) -> jax.Array:
        hidden = jax.nn.relu(product(query.features, query.memory["projection"]))
        return linear_scores(hidden, query)
