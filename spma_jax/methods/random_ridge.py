"""Our default head for texts and embeddings: ridge regression on a random layer of unit rows."""

from dataclasses import replace
from typing import NamedTuple

import chex
import jax
import numpy as np

from spma_jax import heads
from spma_jax.method import Drawn, Query, Role, Setup, setting
from spma_jax.methods._shared.closed_form import ClosedForm, mean_cosines
from spma_jax.methods._shared.pooled import Pooled, drawn_scores
from spma_jax.settings.fields import Count, NonNegative, Seed


class Widened(NamedTuple):
    means: chex.Array  # of the widened rows
    counts: chex.Array
    covariance: chex.Array
    weights: chex.Array
    biases: chex.Array
    projection: chex.Array

    @property
    def classes(self) -> Pooled:
        return Pooled(self.means, self.counts, self.covariance)


class RandomRidge(ClosedForm[Widened]):
    """Ridge regression on a fixed random layer. Up to five examples a class, it is `Lda`.

    It needs no tuning, and any two of its models on one backbone can be merged.

    Paper:
      Ours.

    Stores:
      Sums of a layer of width W: about W² + W(d + 2C).

    Example:
      model = spma_jax.fit(RandomRidge(), texts, y).update(more_texts, y_new)
    """

    class Settings(ClosedForm.Settings):
        # The width of a feature row with its random features. The model stores its square, in
        # float32.
        width: Count = setting(3072, Role.FIXED)
        layer_seed: Seed = setting(0, Role.FIXED)  # Draws the random layer.
        penalty: NonNegative = 0.0  # Added to the Gram matrix's diagonal; 0 takes it from the sums.

    settings: Settings

    def init_memory(self, setup: Setup) -> Widened:
        own = self.settings
        layer = heads.random_layer(setup.feature_dim, width=own.width, seed=own.layer_seed)
        blank = Pooled.blank(replace(setup, feature_dim=sum(layer.shape)))
        return Widened(*blank, np.zeros_like(blank.means), np.zeros(setup.num_classes), layer)

    def summed_rows(self, memory: Widened, features: chex.Array) -> chex.Array:
        return heads.widen(features, memory.projection)

    def stored_sums(self, memory: Widened) -> heads.Sums:
        return memory.classes.sums

    def with_sums(self, memory: Widened, sums: heads.Sums) -> Widened:
        return memory._replace(**memory.classes.replaced_by(sums)._asdict())

    def solved(self, memory: Widened, sums: heads.Sums) -> Widened:
        head = heads.solve_random_ridge(sums, memory.projection, penalty=self.settings.penalty)
        return memory._replace(weights=head.weights, biases=head.biases)

    def scores(self, query: Query[Widened]) -> jax.Array:
        memory, rows = query.memory, self.summed_rows(query.memory, query.features)
        return heads.scores(heads.Linear(memory.weights, memory.biases, True), rows)

    def familiarity(self, query: Query[Widened]) -> jax.Array:
        memory, rows = query.memory, self.summed_rows(query.memory, query.features)
        return mean_cosines(rows, memory.means, memory.counts, fair=True)

    def drawn_scores(self, memory: Widened) -> Drawn:
        return drawn_scores(memory.classes, memory.weights, memory.biases)
