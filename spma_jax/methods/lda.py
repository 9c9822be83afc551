"""Linear discriminant analysis: class means, and one shrunk covariance about them.

Streaming LDA (Hayes and Kanan, 2020) approximates that covariance. Here it is exact, and so does
not depend on the order of the images. Classes count as equally likely, whatever their sizes.
"""

from typing import NamedTuple

import chex
import jax
import numpy as np

from spma_jax._maths.rows import product
from spma_jax.method import CurrentTask, Drawn, Method, MethodSettings, Query, Setup
from spma_jax.methods._shared.closed_form import ClosedForm, mean_cosines
from spma_jax.methods._shared.pooled import Pooled, drawn_scores, with_task
from spma_jax.methods._shared.prototypes import blank_means
from spma_jax.settings.fields import Fraction

_LEAST_SHRINKAGE = 1e-4
_CENTRE_STEP = 16  # standard deviations


class Discriminant(NamedTuple):
    means: chex.Array
    counts: chex.Array
    covariance: chex.Array
    weights: chex.Array  # (classes, d), solved from those
    biases: chex.Array

    @property
    def classes(self) -> Pooled:
        return Pooled(self.means, self.counts, self.covariance).in_float64()


class LdaHead(Method[Discriminant]):
    """Classifies by linear discriminant analysis, however the backbone is trained."""

    class Settings(MethodSettings):
        shrinkage: Fraction = 0.0  # The identity's share of the covariance; 0 estimates the best.
        balanced: bool = True  # Keeps a small class from taking the others' examples.

    settings: Settings

    def init_memory(self, setup: Setup) -> Discriminant:
        return Discriminant(*Pooled.blank(setup), blank_means(setup), np.zeros(setup.num_classes))

    def end_task(self, task: CurrentTask[Discriminant]) -> Discriminant:
        return self.solved(with_task(task.memory.classes, task))

    def solved(self, classes: Pooled) -> Discriminant:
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
        return Discriminant(*classes, weights, biases)

    def scores(self, query: Query[Discriminant]) -> jax.Array:
        return product(query.features, query.memory.weights.T) + query.memory.biases

    def familiarity(self, query: Query[Discriminant]) -> jax.Array:
        memory = query.memory
        return mean_cosines(query.features, memory.means, memory.counts, self.settings.balanced)

    def drawn_scores(self, memory: Discriminant) -> Drawn:
        return drawn_scores(memory.classes, memory.weights, memory.biases)

    def after_removal(self, memory: Discriminant) -> Discriminant:
        return memory if self.settings.balanced else self.solved(memory.classes)


class Lda(LdaHead, ClosedForm[Discriminant]):
    """Keeps each class's mean and one covariance for all, and so forgets nothing.

    Example:
      model = spma_jax.fit(Lda(), x, y).update(x_new, y_new)
    """

    class Settings(LdaHead.Settings, ClosedForm.Settings):
        pass

    settings: Settings


def oracle_shrinkage(covariance: np.ndarray, freedom: int) -> float:
    """Returns the OAS estimate (Chen et al., 2010), from the covariance and its row count."""
    squares, trace = np.square(covariance).sum(), covariance.trace()
    spread = (freedom + 1) * (squares - trace**2 / len(covariance))
    return float(np.clip((squares + trace**2) / spread, _LEAST_SHRINKAGE, 1)) if spread > 0 else 1.0


def held_out_distance(
    covariance: np.ndarray, precision: np.ndarray, share: float, count: int, freedom: int
) -> float:
    """Returns a new row's expected squared distance from its true mean, by leaving one out."""
    in_sample, freedom = np.sum(precision * covariance), max(freedom, 1)
    leverage = min((1 - share) * in_sample / freedom, 1)
    # The shrunk covariance itself would give d.
    return min(in_sample * count / freedom / max(1 - leverage, 1e-12), len(covariance))
