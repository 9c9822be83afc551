"""Semantic drift compensation (Yu et al., 2020): a mean drifts as the new images near it do."""

import numpy as np
import scipy

from spma_jax.config.baselines import SdcPreset
from spma_jax.methods.baselines.prototypes import MovedMeans, feature_pairs, unit, weighted_drift
from spma_jax.methods.contexts import FinishedTask


class Sdc(MovedMeans):
    preset: SdcPreset

    def moved(self, means: np.ndarray, task: FinishedTask) -> np.ndarray:
        old, new = feature_pairs(task)
        # The kernel's width was published for embeddings of length 1.
        squared = scipy.spatial.distance.cdist(unit(means), unit(old), "sqeuclidean")
        return means + weighted_drift(-squared / (2 * self.preset.sigma**2), old, new)
