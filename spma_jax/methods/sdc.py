"""Semantic drift compensation (Yu et al., 2020)."""

import numpy as np
import scipy

from spma_jax._maths.linear_algebra import unit_rows
from spma_jax.method import (
    CurrentTask,
)
from spma_jax.methods._shared.prototypes import feature_pairs, weighted_drift
from spma_jax.methods.lwf import Lwf, MovedMeans
from spma_jax.settings.fields import Positive


class Sdc(MovedMeans):
    """Moves each old mean as the new examples near it have drifted.

    Paper:
      Yu et al., 2020; yulu0724/SDC-IL.

    Stores:
      Class means: Cd.

    Departures:
      - It trains by LwF, as ADC's rerun does, and not by a triplet loss.
      - The kernel sees unit vectors. On raw features, the published width gives every image the
        same weight.

    Example:
      model = spma_jax.fit(Sdc(), x, y).update(x_new, y_new)
    """

    class Settings(Lwf.Settings):
        sigma: Positive = 0.3  # The width of the kernel that weighs nearby images.

    settings: Settings

    def moved(self, means: np.ndarray, task: CurrentTask) -> np.ndarray:
        old, new = feature_pairs(task)
        # The kernel's width was published for embeddings of length 1.
        squared = scipy.spatial.distance.cdist(unit_rows(means), unit_rows(old), "sqeuclidean")
        return means + weighted_drift(-squared / (2 * self.settings.sigma**2), old, new)
