"""Linear discriminant analysis: class means, and one shrunk covariance about them.

Streaming LDA (Hayes and Kanan, 2020) approximates that covariance. Here it is exact, and so does
not depend on the order of the images. Classes count as equally likely, whatever their sizes.
"""

from typing import Any

import jax
import numpy as np

from spma_jax.incremental.methods.closed_form import ClosedFormSettings, linear_scores, mean_cosines
from spma_jax.incremental.methods.pooled import Pooled, drawn_scores, with_task
from spma_jax.incremental.methods.prototypes import blank_means
from spma_jax.method import CurrentTask, Method, Query, Setup
from spma_jax.settings.fields import Fraction

_LEAST_SHRINKAGE = 1e-4
_CENTRE_STEP = 16  # standard deviations


class Lda(Method):
    class Settings(ClosedFormSettings):
        shrinkage: Fraction = 0.0  # The identity's share of the covariance; 0 estimates the best.
        balanced: bool = True  # Keeps a small class from taking the others' examples.

    def init_memory(self, setup: Setup) -> dict[str, Any]:
        head = {"weights": blank_means(setup), "biases": np.zeros(setup.num_classes)}
        return Pooled.blank(setup)._asdict() | head

    def end_task(self, task: CurrentTask) -> dict[str, Any]:
        return self.solved(with_task(Pooled.of(task.memory), task))

    def solved(self, classes: Pooled) -> dict[str, Any]:
        """The memory for those statistics."""
        means, counts, covariance = classes
        freedom = np.maximum(counts - 1, 0).sum()
        share = self.settings.shrinkage or oracle_shrinkage(covariance, freedom)
        typical = covariance.diagonal().mean() if freedom else 0
        shrunk = (1 - share) * covariance + share * (typical or 1) * np.eye(len(covariance))
        precision = np.linalg.inv(shrunk)
        # Scores about the centre of the classes stay accurate in float32 far from the origin.
        centre = means[counts > 0].mean(0)
        if self.settings.balanced:  # The exact centre would give away a class that is removed.
            step = 2 ** np.ceil(np.log2(_CENTRE_STEP * np.sqrt(typical or means.var() or 1)))
            centre = np.round(centre / step) * step
        weights = (means - centre) @ precision
        biases = -0.5 * np.sum(weights * (means + centre), axis=1)
        # The mean of few images is noisy, and so lies further from every image. Undoing all of that
        # is right on average, but lets the luckiest small class take the others' images.
        noise = held_out_distance(covariance, precision, share, counts.sum(), freedom)
        biases += (0.25 if self.settings.balanced else 0.5) * noise / np.maximum(counts, 1)
        return classes._asdict() | {"weights": weights, "biases": biases}

    def scores(self, query: Query) -> jax.Array:
        return linear_scores(query.features, query)

    def _familiarity(self, query: Query) -> jax.Array:
        means, counts = query.memory["means"], query.memory["counts"]
        return mean_cosines(query.features, means, counts, self.settings.balanced)

    def _drawn_scores(self, memory: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        return drawn_scores(memory)

    def _after_removal(self, memory: dict[str, Any]) -> dict[str, Any]:
        return memory if self.settings.balanced else self.solved(Pooled.of(memory))


def oracle_shrinkage(covariance: np.ndarray, freedom: int) -> float:
    """The OAS estimate (Chen et al., 2010), which needs only the covariance and its row count."""
    squares, trace = np.square(covariance).sum(), covariance.trace()
    spread = (freedom + 1) * (squares - trace**2 / len(covariance))
    return float(np.clip((squares + trace**2) / spread, _LEAST_SHRINKAGE, 1)) if spread > 0 else 1.0


def held_out_distance(
    covariance: np.ndarray, precision: np.ndarray, share: float, count: int, freedom: int
) -> float:
    """A new row's expected squared Mahalanobis distance from its true mean, by leaving one out."""
    in_sample, freedom = np.sum(precision * covariance), max(freedom, 1)
    leverage = min((1 - share) * in_sample / freedom, 1)
    # The shrunk covariance itself would give d.
    return min(in_sample * count / freedom / max(1 - leverage, 1e-12), len(covariance))
