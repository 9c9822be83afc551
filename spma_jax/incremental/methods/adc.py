"""Adversarial drift compensation (Goswami et al., 2024).

New images are perturbed until the old network takes them for an old class, and stand in for it.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from spma_jax.incremental.methods.lwf import Lwf
from spma_jax.incremental.methods.prototypes import MovedMeans, feature_pairs
from spma_jax.method import CurrentTask, Network
from spma_jax.settings.fields import Count, Positive
from spma_jax.training.programs import jitted


class Adc(MovedMeans):
    class Settings(Lwf.Settings):
        attack_images: Count = 100  # New images that are moved towards each old class.
        attack_steps: Count = 3  # Gradient steps that move them.
        attack_size: Positive = 25.0  # A step's length, over all those images together.

    def moved(self, means: np.ndarray, task: CurrentTask) -> np.ndarray:
        (old, new), drifts = feature_pairs(task), []
        old_network, network = jax.device_put((task.old_network, task.network))
        approach, features = jitted(_approach), jitted(Network.features)
        for index, distances in enumerate(scipy.spatial.distance.cdist(means, old)):
            rows = np.argsort(distances, kind="stable")[: self.settings.attack_images]
            inputs = task.inputs(rows, augmented=True)
            bounds = inputs.min(), inputs.max()
            for _ in range(self.settings.attack_steps):
                inputs = approach(
                    old_network, inputs, means[index], self.settings.attack_size, bounds
                )
            before, after = (np.asarray(features(n, inputs)) for n in (old_network, network))
            fooled = scipy.spatial.distance.cdist(before, means).argmin(1) == index
            drift = (after - before)[fooled] if fooled.any() else (new - old)[rows]
            drifts.append(drift.mean(0))
        return means + np.array(drifts)


def _approach(network: Network, inputs: Any, target: Any, size: Any, bounds: Any) -> jax.Array:
    """One step towards `target`, whose length over all the images together is `size`."""
    slope = jax.grad(lambda x: jnp.square(network.features(x) - target).sum())(inputs)
    length = jnp.maximum(jnp.sqrt(jnp.square(slope).sum()), 1e-20)
    return jnp.clip(inputs - size * slope / length, *bounds)
