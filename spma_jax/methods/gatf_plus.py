"""Our variant of GATF."""

import jax
import jax.numpy as jnp
import numpy as np

from spma_jax._maths.covariances import shrunk_covariance
from spma_jax._maths.rows import product
from spma_jax.method import (
    CurrentTask,
    Layers,
    Query,
    Setup,
)
from spma_jax.methods._shared.distilled import Distilled, plain_views
from spma_jax.methods._shared.pooled import Pooled, moved, with_rows
from spma_jax.settings.fields import NonNegative, Weight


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

    settings: Settings

    def layers(self) -> Layers:
        return super().layers()._replace(keeps_projection=False)

    def init_memory(self, setup: Setup) -> Pooled:
        return Pooled.blank(setup)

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
