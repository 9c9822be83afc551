"""RanPAC (McDonnell et al., 2023): ridge regression on a wide random layer."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from spma_jax._maths.rows import product
from spma_jax.incremental.methods.ridge import Ridge
from spma_jax.method import Arrays, CurrentTask, Setup
from spma_jax.settings.fields import Count


class Ranpac(Ridge):
    class Settings(Ridge.Settings):
        width: Count = 10_000  # Of the random layer. The model stores its square, in float32.

        fixed_fields = ("width",)

    def init_memory(self, setup: Setup) -> Arrays:
        sums = super().init_memory(replace(setup, feature_dim=self.settings.width))
        return sums | {"projection": np.zeros((setup.feature_dim, self.settings.width), np.float32)}

    def expanded(self, features: Any, memory: Arrays) -> Any:
        if isinstance(features, np.ndarray):
            return np.maximum(features @ memory["projection"], 0)
        return jax.nn.relu(product(features, memory["projection"]))

    def end_task(self, task: CurrentTask) -> Arrays:
        projection = task.memory["projection"]
        if not task.old_classes.any():
            projection[:] = task.rng.standard_normal(projection.shape)
        return super().end_task(task)
