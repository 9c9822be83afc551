"""Learnable drift compensation (Gomez-Villa et al., 2024): one linear map moves every mean."""

import numpy as np

from spma_jax.incremental.methods.lwf import Lwf
from spma_jax.incremental.methods.prototypes import MovedMeans, feature_pairs, linear_map
from spma_jax.method import CurrentTask
from spma_jax.settings.fields import NonNegative


class Ldc(MovedMeans):
    class Settings(Lwf.Settings):
        map_ridge: NonNegative = 0.01  # Pulls the map to the identity, in mean squares.

    def moved(self, means: np.ndarray, task: CurrentTask) -> np.ndarray:
        return means @ linear_map(*feature_pairs(task), self.settings.map_ridge)
