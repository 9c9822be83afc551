"""Adversarial drift compensation (Goswami et al., 2024).

New images are perturbed until the old network takes them for an old class, and stand in for it.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from spma_jax.config.baselines import AdcPreset
from spma_jax.methods.baselines.prototypes import MovedMeans, feature_pairs
from spma_jax.methods.contexts import FinishedTask, Network


class Adc(MovedMeans):
    preset: AdcPreset

    def moved(self, means: np.ndarray, task: FinishedTask) -> np.ndarray:
        (old, new), drifts = feature_pairs(task), []
        old_network, network = jax.device_put((task.old_network, task.network))
        for index, distances in enumerate(scipy.spatial.distance.cdist(means, old)):
            rows = np.argsort(distances, kind="stable")[: self.preset.attack_images]
            inputs = task.inputs(rows, augmented=True)
            bounds = inputs.min(), inputs.max()
            for _ in range(self.preset.attack_steps):
                inputs = _approach(
                    old_network, inputs, means[index], self.preset.attack_size, bounds
                )
            before, after = (np.asarray(_features(n, inputs)) for n in (old_network, network))
            fooled = scipy.spatial.distance.cdist(before, means).argmin(1) == index
            drift = (after - before)[fooled] if fooled.any() else (new - old)[rows]
            drifts.append(drift.mean(0))
        return means + np.array(drifts)


@jax.jit
def _approach(network: Network, inputs: Any, target: Any, size: Any, bounds: Any) -> jax.Array:
    """One step towards `target`, whose length over all the images together is `size`."""
    slope = jax.grad(lambda x: jnp.square(network.features(x) - target).sum())(inputs)
    length = jnp.maximum(jnp.sqrt(jnp.square(slope).sum()), 1e-20)
    return jnp.clip(inputs - size * slope / length, *bounds)


_features = jax.jit(Network.features)
