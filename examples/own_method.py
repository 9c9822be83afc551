"""A method of your own: hold the features still, and classify by the nearest class mean.

spma-jax train --config=digits_incremental --workdir=runs/own \\
  --config.methods=finetune,examples/own_method.py:NearestMean
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import spma_jax
from spma_jax.method import Terms


class NearestMean(spma_jax.Method):
    class Settings(spma_jax.MethodSettings):
        weight: float = 10.0

    settings: Settings  # only for type checkers

    def init_memory(self, setup: Any) -> dict[str, Any]:
        return {"means": np.zeros((setup.num_classes, setup.feature_dim))}

    def loss(self, batch: Any) -> Terms:
        drift = batch.mean(jnp.square(batch.features - batch.old_features).mean(1))
        return {"cross_entropy": batch.cross_entropy(), "drift": self.settings.weight * drift}

    def end_task(self, task: Any) -> dict[str, Any]:
        return {"means": task.memory["means"] + task.class_means(task.features())}

    def scores(self, query: Any) -> jax.Array:
        return -jnp.square(query.features[:, None] - query.memory["means"]).sum(2)
