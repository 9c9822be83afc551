"""`gatf_plus`, our variant of GATF.

It trains the network as GATF does, but with no adapter. It stores class means and one shared
covariance in the backbone's own features, and moves them by an affine map fitted after each task.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from spma_jax._maths.covariances import shrunk_covariance
from spma_jax._maths.rows import product
from spma_jax.experiment.plan import MethodPlan
from spma_jax.incremental.methods.gatf import GatfSettings
from spma_jax.incremental.methods.pooled import Pooled, moved, with_rows
from spma_jax.incremental.strategy import IncrementalMethodSettings, Strategy
from spma_jax.incremental.task_training import network_only, plain_features
from spma_jax.networks.architectures import Embedding
from spma_jax.networks.backbones import viewed_shape
from spma_jax.settings.fields import CountOrZero, NonNegative, Weight
from spma_jax.training.procedure import Learner, Task


class GatfPlusSettings(IncrementalMethodSettings):
    holdout_examples: CountOrZero = 100
    anchoring: Weight = 5.0  # The weight of the distiller's error.
    map_ridge: Weight = 0.01  # Pulls the map to the identity; relative to the mean square.
    shrinkage: NonNegative = 0.03  # Adds so many times the mean variance to each variance.

    counters_drift = adds_to_known_classes = True

    @property
    def _no_adapter(self) -> GatfSettings:
        return GatfSettings(solver="none", anchoring=self.anchoring, calibration=0.0)

    def _unread(self, settings: Any) -> tuple[str, ...]:
        return *self._no_adapter._unread(settings), "transport.num_samples"

    def strategy(self, plan: MethodPlan, shape: tuple[int, ...], num_classes: int) -> "GatfPlus":
        first, later = self._no_adapter.trainings(plan.settings, shape, num_classes)
        viewed = viewed_shape(plan.settings.data, shape)
        return GatfPlus(first, later, Embedding.unprojected(first.network.backbone, viewed), self)


GATF_PLUS = GatfPlusSettings()


@dataclass(frozen=True)
class GatfPlus(Strategy):
    preset: GatfPlusSettings

    def end_task(self, trained: Learner, before: Learner[Pooled] | None, task: Task) -> Learner:
        def rows(learner: Learner) -> np.ndarray:
            return np.concatenate(plain_features(self.network, learner, task), dtype=np.float64)

        new, classes = rows(trained), self.blank_memory()
        if before is not None:
            classes = moved(before.memory, rows(before), new, self.preset.map_ridge)
        means, counts, spread = with_rows(classes, new, np.resize(task.labels, len(new)))
        stored = Pooled(np.float32(means), np.int32(counts), np.float32(spread))
        return network_only(trained, stored)

    def blank_memory(self) -> Pooled:
        classes, dim = self.first.num_classes, self.network.feature_dim
        means, spread = np.zeros((classes, dim), np.float32), np.zeros((dim, dim), np.float32)
        return Pooled(means, np.zeros(classes, np.int32), spread)

    def scores(self, model: Learner[Pooled], inputs: jax.Array) -> jax.Array:
        return -self.distances(model.memory, self.features(model, inputs))

    def distances(self, classes: Pooled, features: jax.Array) -> jax.Array:
        return distances(features, classes, self.preset.shrinkage)

    def mean_features(self, model: Learner, task: Task) -> np.ndarray:
        return np.stack(plain_features(self.network, model, task)).mean(0)


def distances(features: jax.Array, classes: Pooled, shrinkage: float) -> jax.Array:
    """Squared Mahalanobis distances, shaped (n, classes). No spread counts as the identity."""
    factor = jnp.linalg.cholesky(shrunk_covariance(classes.covariance, shrinkage))
    whitening = jax.scipy.linalg.solve_triangular(factor, jnp.eye(len(factor)), lower=True).T
    offsets = product(features, whitening)[:, None] - product(classes.means, whitening)
    return jnp.where(classes.counts > 0, jnp.square(offsets).sum(2), jnp.inf)
