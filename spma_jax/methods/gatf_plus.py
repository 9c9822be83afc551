"""Our variant of GATF."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from spma_jax import losses
from spma_jax._maths.covariances import shrunk_covariance
from spma_jax._maths.rows import product
from spma_jax.method import (
    Batch,
    CurrentTask,
    Layers,
    Query,
    Setup,
    Terms,
    Weighted,
)
from spma_jax.methods._shared.distilled import Distilled, feature_map, plain_views
from spma_jax.methods._shared.pooled import Pooled, moved, with_rows
from spma_jax.networks.architectures import through_top
from spma_jax.settings.fields import CountOrZero, NonNegative, Positive, Weight


class GatfPlus(Distilled):
    """Trains as `Gatf` does, and moves the classes by an affine map that is fitted after each task.

    It stores class means and one shared covariance, in the backbone's own features.

    Paper:
      Ours.

    Stores:
      Class means and one covariance: d² + C(d + 1).

    Example:
      model = spma_jax.fit(GatfPlus(), x, y).update(x_new, y_new)
    """

    class Settings(Distilled.Settings):
        map_ridge: Weight = 0.01  # Pulls the map to the identity; relative to the mean square.
        shrinkage: NonNegative = 0.03  # Adds so many times the mean variance to each variance.
        # The images of each step that are pushed towards old classes, and distilled too.
        pushed_images: CountOrZero = 0
        push_steps: CountOrZero = 3  # The gradient steps that push them.
        push_size: Positive = 0.1  # The root mean square of a step, in the network's inputs.

    settings: Settings

    def layers(self) -> Layers:
        return super().layers()._replace(keeps_projection=False)

    def init_memory(self, setup: Setup) -> Pooled:
        return Pooled.blank(setup)

    def loss(self, batch: Batch[Pooled]) -> Terms:
        if not self.settings.pushed_images:
            return super().loss(batch)
        inputs = self._pushed(batch)
        restored = feature_map(batch.params["distiller"], batch.network.features(inputs))
        error = losses.manifold_anchoring_loss(restored, batch.old_network.features(inputs))
        return super().loss(batch) | {"pushed": Weighted(self.settings.anchoring, error)}

    def _pushed(self, batch: Batch[Pooled]) -> jax.Array:
        """Returns new images, moved towards draws from the old classes (Honda, 2026)."""
        own, (means, _, covariance) = self.settings, batch.memory
        class_key, noise_key = jax.random.split(batch.key)
        chances = jnp.where(batch.old_classes, 0, -jnp.inf)
        chosen = means[jax.random.categorical(class_key, chances, shape=(own.pushed_images,))]
        noise = jnp.sqrt(jnp.diag(covariance)) * jax.random.normal(noise_key, chosen.shape)
        targets, old = chosen + noise, batch.old_network
        gaps = jnp.square(through_top(old, targets)[:, None] - batch.old_features).sum(2)
        backbone = old.replace(architecture=dataclasses.replace(old.architecture, skips_top=True))
        inputs = batch.inputs[jnp.where(batch.mask, gaps, jnp.inf).argmin(1)]
        slope_at = jax.grad(lambda x: jnp.square(backbone.features(x) - targets).sum())
        for _ in range(own.push_steps):
            slope = slope_at(inputs)
            length = jnp.sqrt(jnp.square(slope).mean(tuple(range(1, slope.ndim)), keepdims=True))
            inputs -= own.push_size * slope / jnp.maximum(length, 1e-20)
        return inputs

    def end_task(self, task: CurrentTask[Pooled]) -> Pooled:
        classes, new = task.memory, np.concatenate(plain_views(task))
        if task.old_network is not None:
            old = np.concatenate(plain_views(task, old=True))
            classes = moved(classes, old, new, self.settings.map_ridge)
        return with_rows(classes, new, np.resize(task.labels, len(new)))

    def scores(self, query: Query[Pooled]) -> jax.Array:
        return -self.distances(query.memory, query.features)

    def distances(self, classes: Pooled, features: jax.Array) -> jax.Array:
        """Returns (n, classes) squared Mahalanobis distances. No spread counts as the identity."""
        factor = jnp.linalg.cholesky(shrunk_covariance(classes.covariance, self.settings.shrinkage))
        whitening = jax.scipy.linalg.solve_triangular(factor, jnp.eye(len(factor)), lower=True).T
        offsets = product(features, whitening)[:, None] - product(classes.means, whitening)
        return jnp.where(classes.counts > 0, jnp.square(offsets).sum(2), jnp.inf)

    def mean_features(self, task: CurrentTask) -> np.ndarray:
        """Returns what each example adds to its class's mean, for a run's measure of drift."""
        return plain_views(task).mean(0)
