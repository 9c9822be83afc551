"""Feature covariance-aware metric, FeCAM (Goswami et al., 2023)."""

from typing import Annotated, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import scipy

from spma_jax import gaussians
from spma_jax._maths.blocks import map_in_blocks
from spma_jax._maths.rows import product, unit_rows
from spma_jax.method import CurrentTask, HeadKind, MethodSettings, Query, Setup, setting
from spma_jax.methods._shared.closed_form import FrozenAfterFirstTask
from spma_jax.methods._shared.pooled import Pooled, with_rows
from spma_jax.methods._shared.prototypes import blank_matrices, blank_means, covariance, unit
from spma_jax.settings.fields import Positive, rule

_Power = Annotated[float, rule(lambda value: 0 < value <= 1, "above 0 and at most 1")]


class Classes(NamedTuple):
    means: chex.Array
    covariances: chex.Array  # after Tukey's transform


class UnitClasses(NamedTuple):
    """The memory of the form that the authors run on a pretrained ViT."""

    unit_means: chex.Array
    counts: chex.Array
    covariances: chex.Array
    whitenings: chex.Array  # They follow from those, but take too long to find for each batch.


def _is_usual_form(settings: "Fecam.Settings") -> bool:
    return not settings.vit_form


class Fecam(FrozenAfterFirstTask[Classes | UnitClasses]):
    """Freezes the backbone, and picks the nearest class under each one's own covariance.

    Example:
      model = spma_jax.fit(Fecam(vit_form=True), x, y).update(x_new, y_new)
    """

    class Settings(MethodSettings):
        head: HeadKind = setting("cosine", when=_is_usual_form)  # Trains the first task.
        power: _Power = setting(0.5, when=_is_usual_form)  # Of Tukey's transform.
        # Of each covariance. It equals the paper's 1, applied twice.
        shrinkage: Positive = setting(3.0, when=_is_usual_form)
        vit_form: bool = False  # Trains nothing, uses unit features, and reads none of those three.
        # In that form, a small class borrows the others' covariance.
        balanced: bool = setting(True, when=lambda settings: settings.vit_form)

    settings: Settings

    @property
    def adds_to_known_classes(self) -> bool:
        return self.settings.vit_form

    @property
    def trains_backbone(self) -> bool:
        return not self.settings.vit_form

    def init_memory(self, setup: Setup) -> Classes | UnitClasses:
        means, matrices = blank_means(setup), blank_matrices(setup)
        if self.settings.vit_form:
            return UnitClasses(means, np.zeros(setup.num_classes, int), matrices, matrices)
        return Classes(means, matrices)

    def end_task(self, task: CurrentTask) -> Classes | UnitClasses:
        if self.settings.vit_form:
            return _with_unit_rows(task, self.settings.balanced)
        features, (means, covariances) = task.features(), task.memory
        transformed, dim = self._tukey(features), features.shape[1]
        off_diagonal = 1 - np.eye(dim)
        for label in np.flatnonzero(task.new_classes):
            spread = covariance(transformed[task.labels == label])
            typical = np.sum(spread * off_diagonal) / max(dim * (dim - 1), 1)
            # The diagonal gets its share of the shrinkage in `class_distances`.
            covariances[label] = spread + self.settings.shrinkage * typical * off_diagonal
        return Classes(means + task.class_means(features), covariances)

    def scores(self, query: Query[Classes | UnitClasses]) -> jax.Array:
        if isinstance(memory := query.memory, UnitClasses):
            return -_unit_distances(memory, unit_rows(query.features))
        means = self._tukey(memory.means)
        classes = gaussians.ClassGaussians(means, memory.covariances, jnp.ones(len(means)))
        features = self._tukey(query.features)
        return -gaussians.class_distances(features, classes, shrinkage=self.settings.shrinkage)

    def after_removal(self, memory: Classes | UnitClasses) -> Classes | UnitClasses:
        if isinstance(memory, UnitClasses) and self.settings.balanced:
            return _with_borrowed_whitenings(memory)
        return memory

    def _tukey(self, features: chex.Array) -> chex.Array:
        # Keeping the sign admits a backbone that does not end in a ReLU.
        numpy = features.__array_namespace__()
        return numpy.sign(features) * abs(features) ** self.settings.power


def _with_unit_rows(task: CurrentTask[UnitClasses], balanced: bool) -> UnitClasses:
    means, counts, covariances, whitenings = task.memory
    for features, labels in task.chunks(means.shape[1]):
        for label in np.unique(labels):
            own = Pooled(np.float64(means[[label]]), counts[[label]], covariances[label])
            rows = unit(features[labels == label])
            own = with_rows(own, rows, np.zeros(len(rows), int))
            (means[label],), (counts[label],), covariances[label] = own
    if balanced:
        return _with_borrowed_whitenings(task.memory)
    for label in np.flatnonzero(task.new_classes):
        whitenings[label] = _whitening(covariances[label].astype(float))
    return task.memory


def _unit_distances(memory: UnitClasses, features: jax.Array) -> jax.Array:
    def distances(label: jax.Array) -> jax.Array:
        offsets = features - memory.unit_means[label]
        return jnp.square(product(offsets, memory.whitenings[label])).sum(1)

    return map_in_blocks(distances, len(memory.counts), features.size + features.shape[1] ** 2).T


def _with_borrowed_whitenings(memory: UnitClasses) -> UnitClasses:
    """Returns the memory with each class measured as if it had d more rows of the pooled spread.

    A few rows span few directions, and in the others their class would seem far from everything.
    """
    counts, covariances = memory.counts, memory.covariances
    whitenings, dim = np.zeros_like(covariances), covariances.shape[1]
    pooled = np.tensordot((counts / counts.sum()).astype(covariances.dtype), covariances, 1)
    for label in np.flatnonzero(counts):
        mixed = counts[label] * covariances[label].astype(float) + dim * pooled
        # The noise of its mean adds to every distance, and `lda` too allows for half of that.
        whitenings[label] = _whitening(mixed) * (1 + 1 / counts[label]) ** -0.25
    return memory._replace(whitenings=whitenings)


def _whitening(covariance: np.ndarray) -> np.ndarray:
    """Returns the map that whitens under the shrunk covariance's correlation matrix."""
    identity = np.eye(len(covariance))
    shrunk = covariance + (covariance.diagonal().mean() or 1) * identity
    spreads = np.sqrt(shrunk.diagonal())
    factor = np.linalg.cholesky(shrunk / np.outer(spreads, spreads))
    return scipy.linalg.solve_triangular(factor, identity, lower=True).T
