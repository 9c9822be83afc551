"""Adversarial drift compensation (Goswami et al., 2024)."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from spma_jax.method import CurrentTask, Network, jitted
from spma_jax.methods._shared.prototypes import feature_pairs
from spma_jax.methods.lwf import Lwf, MovedMeans
from spma_jax.settings.fields import Count, Positive


class Adc(MovedMeans):
    """Moves each old mean as new images drift that were perturbed until they pass for its class.

    Paper:
      Goswami et al., 2024; dipamgoswami/ADC.

    Stores:
      Class means: Cd.

    Departures:
      - All means move together, so that the class order does not matter. The source tests later
        classes against means that have already moved.
      - Images are clipped to the range of the chosen ones, and not to the task's.

    Example:
      model = spma_jax.fit(Adc(), x, y).update(x_new, y_new)
    """

    class Settings(Lwf.Settings):
        attack_images: Count = 100  # New images that are moved towards each old class.
        attack_steps: Count = 3  # The gradient steps that move those images.
        attack_size: Positive = 25.0  # A step's length, over all those images together.

    settings: Settings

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


def _approach(
    network: Network, inputs: jax.Array, target: jax.Array, size: float, bounds: tuple[float, float]
) -> jax.Array:
    """Takes one step towards `target`, whose length over all the images together is `size`."""
    slope = jax.grad(lambda x: jnp.square(network.features(x) - target).sum())(inputs)
    length = jnp.maximum(jnp.sqrt(jnp.square(slope).sum()), 1e-20)
    return jnp.clip(inputs - size * slope / length, *bounds)
