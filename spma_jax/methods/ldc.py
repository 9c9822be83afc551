"""Learnable drift compensation (Gomez-Villa et al., 2024)."""

import numpy as np

from spma_jax.method import (
    CurrentTask,
)
from spma_jax.methods._shared.prototypes import feature_pairs, linear_map
from spma_jax.methods.lwf import Lwf, MovedMeans
from spma_jax.settings.fields import NonNegative


class Ldc(MovedMeans):
    """Moves every old mean by one linear map, which is fitted to the new examples' drift.

    Paper:
      Gomez-Villa et al., 2024; alviur/ldc.

    Stores:
      Class means: Cd.

    Departures:
      - The map is solved, since a short task has too few steps for the source's 20 epochs of Adam.
        It leaves unspanned directions alone, and `map_ridge` keeps it from fitting noise.

    Example:
      model = spma_jax.fit(Ldc(), x, y).update(x_new, y_new)
    """

    class Settings(Lwf.Settings):
        map_ridge: NonNegative = 0.01  # Pulls the map to the identity, in mean squares.

    settings: Settings

    def moved(self, means: np.ndarray, task: CurrentTask) -> np.ndarray:
        return means @ linear_map(*feature_pairs(task), self.settings.map_ridge)
