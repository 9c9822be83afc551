"""Linear discriminant analysis: class means, and one shrunk covariance about them."""

from typing import NamedTuple

import chex
import jax
import numpy as np

from spma_jax import heads
from spma_jax.method import Drawn, MethodSettings, Query, Setup
from spma_jax.methods._shared.closed_form import ClosedForm, FromSums, mean_cosines
from spma_jax.methods._shared.pooled import Pooled, drawn_scores
from spma_jax.methods._shared.prototypes import blank_means
from spma_jax.settings.fields import Fraction


class Discriminant(NamedTuple):
    means: chex.Array
    counts: chex.Array
    covariance: chex.Array
    weights: chex.Array  # (classes, d), solved from those
    biases: chex.Array

    @property
    def classes(self) -> Pooled:
        return Pooled(self.means, self.counts, self.covariance)


class LdaHead(FromSums[Discriminant]):
    """Classifies by linear discriminant analysis, however the backbone is trained."""

    class Settings(MethodSettings):
        shrinkage: Fraction = 0.0  # The identity's weight in the covariance; 0 estimates the best.
        balanced: bool = True  # Keeps a small class from taking the others' examples.

    settings: Settings

    def init_memory(self, setup: Setup) -> Discriminant:
        return Discriminant(*Pooled.blank(setup), blank_means(setup), np.zeros(setup.num_classes))

    def stored_sums(self, memory: Discriminant) -> heads.Sums:
        return memory.classes.sums

    def with_sums(self, memory: Discriminant, sums: heads.Sums) -> Discriminant:
        return memory._replace(**memory.classes.replaced_by(sums)._asdict())

    def solved(self, memory: Discriminant, sums: heads.Sums) -> Discriminant:
        own = self.settings
        head = heads.solve_lda(sums, shrinkage=own.shrinkage, balanced=own.balanced)
        return memory._replace(weights=head.weights, biases=head.biases)

    def scores(self, query: Query[Discriminant]) -> jax.Array:
        memory = query.memory
        return heads.scores(heads.Linear(memory.weights, memory.biases, True), query.features)

    def familiarity(self, query: Query[Discriminant]) -> jax.Array:
        memory = query.memory
        return mean_cosines(query.features, memory.means, memory.counts, self.settings.balanced)

    def drawn_scores(self, memory: Discriminant) -> Drawn:
        return drawn_scores(memory.classes, memory.weights, memory.biases)

    def after_removal(self, memory: Discriminant) -> Discriminant:
        return memory if self.settings.balanced else super().after_removal(memory)


class Lda(LdaHead, ClosedForm[Discriminant]):
    """Keeps each class's mean and one covariance for all, and so forgets nothing.

    Paper:
      After Hayes and Kanan, 2020.

    Stores:
      Class means and one covariance: d² + 2C(d + 1).

    Departures:
      - The covariance is exact, and shrunk by the OAS estimate, so that the order does not matter
        and five examples a class are enough. The source shrinks a running estimate by 1e-4.
      - It subtracts half the distance that a mean's own noise adds, unless `balanced=False`. With
        none, a small class loses to the large ones. With all, the luckiest small class takes their
        examples.

    Example:
      model = spma_jax.fit(Lda(), x, y).update(x_new, y_new)
    """

    class Settings(LdaHead.Settings, ClosedForm.Settings):
        pass

    settings: Settings
