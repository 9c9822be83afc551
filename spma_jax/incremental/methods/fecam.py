"""Feature covariance-aware metric (Goswami et al., 2023): a frozen backbone, and Mahalanobis."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from spma_jax import gaussians
from spma_jax.incremental.methods.fecam_vit import FecamVit, with_borrowed_whitenings
from spma_jax.incremental.methods.prototypes import blank_matrices, blank_means, covariance
from spma_jax.incremental.strategy import HeadKind, IncrementalMethodSettings
from spma_jax.method import CurrentTask, Method, Query, Setup
from spma_jax.settings.fields import Positive, Rule

_Power = Annotated[float, Rule(lambda value: 0 < value <= 1, "above 0 and at most 1")]


class Fecam(Method):
    class Settings(IncrementalMethodSettings):
        head: HeadKind = "cosine"  # Trains the first task.
        power: _Power = 0.5  # Of Tukey's transform.
        shrinkage: Positive = 3.0  # Of each covariance. It equals the paper's 1, applied twice.
        vit_form: bool = False  # Trains nothing, uses unit features, and reads none of those three.
        balanced: bool = True  # In that form, a small class borrows the others' covariance.

        frozen_backbone = True

        @property
        def keeps_sums(self) -> bool:  # type: ignore[override]
            return self.vit_form

        @property
        def trains_backbone(self) -> bool:
            return not self.vit_form

        def _idle_fields(self) -> tuple[str, ...]:
            return ("head", "power", "shrinkage") if self.vit_form else ("balanced",)

    def init_memory(self, setup: Setup) -> dict[str, Any]:
        if self.settings.vit_form:
            return FecamVit().init_memory(setup)
        return {"means": blank_means(setup), "covariances": blank_matrices(setup)}

    def end_task(self, task: CurrentTask) -> dict[str, Any]:
        if self.settings.vit_form:
            return FecamVit().end_task(task, self.settings.balanced)
        features, covariances = task.features(), task.memory["covariances"]
        transformed = self._tukey(features)
        off_diagonal = 1 - np.eye(dim := features.shape[1])
        for label in np.flatnonzero(task.new_classes):
            spread = covariance(transformed[task.labels == label])
            typical = np.sum(spread * off_diagonal) / max(dim * (dim - 1), 1)
            # The diagonal gets its share of the shrinkage in `class_distances`.
            covariances[label] = spread + self.settings.shrinkage * typical * off_diagonal
        means = task.memory["means"] + task.class_means(features)
        return {"means": means, "covariances": covariances}

    def scores(self, query: Query) -> jax.Array:
        if self.settings.vit_form:
            return FecamVit().scores(query)
        means = self._tukey(query.memory["means"])
        classes = gaussians.ClassGaussians(means, query.memory["covariances"], jnp.ones(len(means)))
        features = self._tukey(query.features)
        return -gaussians.class_distances(features, classes, shrinkage=self.settings.shrinkage)

    def _after_removal(self, memory: dict[str, Any]) -> dict[str, Any]:
        is_shared = self.settings.vit_form and self.settings.balanced
        return with_borrowed_whitenings(memory) if is_shared else memory

    def _tukey(self, features: Any) -> Any:
        # Keeping the sign admits a backbone that does not end in a ReLU.
        numpy = features.__array_namespace__()
        return numpy.sign(features) * abs(features) ** self.settings.power
