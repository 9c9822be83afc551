"""iCaRL (Rebuffi et al., 2017)."""

import jax
import numpy as np

from spma_jax._maths.linear_algebra import unit_rows
from spma_jax._maths.rows import product
from spma_jax.method import (
    Batch,
    CurrentTask,
    Query,
    Setup,
    Terms,
)
from spma_jax.methods._shared.prototypes import blank_means
from spma_jax.methods.lwf import distilled
from spma_jax.methods.replay import Mixture, Replay, over_both
from spma_jax.settings.fields import Positive


class Icarl(Replay):
    """Replays and distils, and classifies by the nearest mean of the stored examples.

    Paper:
      Rebuffi et al., 2017; G-U-N/PyCIL.

    Stores:
      Exemplars, and class means: Cd.

    Departures:
      - As for `replay`.

    Example:
      model = spma_jax.fit(Icarl(replay_size=200), x, y).update(x_new, y_new)
    """

    class Settings(Replay.Settings):
        epoch_share = 0.85
        milestones = (0.475, 0.71)
        temperature: Positive = 2.0  # Softens the logits of the distillation.

    settings: Settings

    def init_memory(self, setup: Setup) -> Mixture:
        return super().init_memory(setup)._replace(directions=blank_means(setup))

    def loss(self, batch: Batch) -> Terms:
        distillation = over_both(batch, lambda part: distilled(part, self.settings.temperature))
        return super().loss(batch) | {"distillation": distillation}

    def end_task(self, task: CurrentTask[Mixture]) -> Mixture:
        assert task.replay is not None
        directions = task.memory.directions
        # A class with no place in the memory keeps the mean of all its images.
        for source in (task, task.replay):
            present = np.unique(source.labels)
            directions[present] = unit_rows(source.class_means(unit_rows(source.features())))[
                present
            ]
        return task.memory._replace(directions=directions)

    def scores(self, query: Query[Mixture]) -> jax.Array:
        return product(unit_rows(query.features), query.memory.directions.T)
