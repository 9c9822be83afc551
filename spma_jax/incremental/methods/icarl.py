"""iCaRL (Rebuffi et al., 2017): replay, distillation, and the nearest mean of stored examples."""

import jax
import numpy as np

from spma_jax._maths.rows import product, unit_rows
from spma_jax.incremental.methods.lwf import distilled
from spma_jax.incremental.methods.prototypes import blank_means, unit
from spma_jax.incremental.methods.rehearsal import RehearsalSettings, Replay, over_both
from spma_jax.method import Arrays, Batch, CurrentTask, Query, Setup
from spma_jax.settings.fields import Positive


class Icarl(Replay):
    class Settings(RehearsalSettings):
        epoch_share = 0.85
        milestones = (0.475, 0.71)
        temperature: Positive = 2.0  # Softens the logits of the distillation.

    def init_memory(self, setup: Setup) -> Arrays:
        return super().init_memory(setup) | {"directions": blank_means(setup)}

    def loss(self, batch: Batch) -> dict[str, jax.Array]:
        distillation = over_both(batch, lambda part: distilled(part, self.settings.temperature))
        return super().loss(batch) | {"distillation": distillation}

    def end_task(self, task: CurrentTask) -> Arrays:
        assert task.replay is not None
        directions = task.memory["directions"]
        # A class with no place in the memory keeps the mean of all its images.
        for source in (task, task.replay):
            present = np.unique(source.labels)
            directions[present] = unit(source.class_means(unit(source.features())))[present]
        return task.memory | {"directions": directions}

    def scores(self, query: Query) -> jax.Array:
        return product(unit_rows(query.features), query.memory["directions"].T)
