"""GATF, the Geometry-Anchored Transport Framework, and AdaGauss, which it builds on.

Each class is stored as a Gaussian. While a later task changes the network, a *transport map* (the
papers' and the code's "adapter") learns where the old features have gone. It is an affine *anchor*,
solved in closed form, plus an MLP, the *residual*. A second MLP, the *distiller*, recovers the old
features from the new, and so holds the network back. After the task, the old Gaussians are moved
through the transport map.
"""

import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from spma_jax import gaussians, losses, transport
from spma_jax.gaussians import ClassGaussians
from spma_jax.method import (
    Batch,
    CurrentTask,
    Params,
    Phase,
    Query,
    Setup,
    Terms,
    Weighted,
    is_on,
    jitted,
    shared,
)
from spma_jax.methods._shared.distilled import Distilled, feature_map, fitted, task_gaussians
from spma_jax.settings.fields import Count, CountOrZero, Fraction, NonNegative, Rate, Weight
from spma_jax.settings.incremental import Covariance, SampleCount
from spma_jax.system.errors import UsageError
from spma_jax.system.trees import zeros_like

_ZEROED_LAYERS = {"none": (), "last": ("last",), "both": ("first", "last")}


class Transporting(NamedTuple):
    """The memory while a task trains."""

    classes: ClassGaussians
    anchor: transport.AffineMap


def _has_anchor(settings: "Gatf.Settings") -> bool:
    return settings.solver != "none"


def _is_finetuned(settings: "Gatf.Settings") -> bool:
    return settings.finetune_adapter


class Gatf(Distilled):
    """Learns new classes with no stored images, by moving a Gaussian of each old class along.

    Paper:
      Xu and Krawczyk, 2026.

    Stores:
      Class Gaussians: C(d² + d + 1).

    Example:
      model = spma_jax.fit(Gatf(anchoring=5.0), x, y).update(x_new, y_new)
    """

    class Settings(Distilled.Settings):
        solver: Literal["sylvester", "ridge", "none"] = "sylvester"  # How the anchor is solved.
        # The residual's layers that start at zero.
        zero_init: Literal["none", "last", "both"] = "last"
        calibration: Weight = 5.0  # The weight of the transport map's error.
        cycle: Weight = 0.0  # The weight of the two round trips through both maps.
        pairwise: Weight = 0.0  # The weight of the two terms on cosine similarities.
        finetune_adapter: bool = False  # Trains the residual alone, after each task.

        rho: Weight = shared("transport.rho", when=_has_anchor)
        anchor_momentum: Fraction = shared("transport.momentum", when=_has_anchor)
        refreshes: Count = shared("transport.refreshes", when=_has_anchor)
        max_batches: Count = shared("transport.max_batches", when=_has_anchor)
        pairwise_rows: Count = shared("transport.pairwise_rows", when=lambda s: s.pairwise)
        num_samples: SampleCount = shared("transport.num_samples")
        finetune_learning_rate: Rate = shared(
            "transport.finetune_learning_rate", when=_is_finetuned
        )
        finetune_milestones: tuple[CountOrZero, ...] = shared(
            "transport.finetune_milestones", when=_is_finetuned
        )
        shrinkage: NonNegative = shared("classifier.shrinkage")
        normalize: bool = shared("classifier.normalize")
        covariance: Covariance = shared("classifier.covariance")
        weigh_diagonal: bool = shared("classifier.weigh_diagonal")
        rank: Count = shared("classifier.rank", when=lambda s: s.covariance == "low_rank")

        @property
        def trains_residual(self) -> bool:
            """Whether the residual trains together with the network."""
            return any(map(is_on, (self.calibration, self.cycle, self.pairwise)))

        def __post_init__(self) -> None:
            # Old classes must not be moved through a constant or a random map.
            if self.solver == "none" and self.zero_init == "both":
                raise UsageError(
                    "solver=none and zero_init=both make the transport map constant. Change one "
                    "of them."
                )
            is_trained = self.trains_residual or self.finetune_adapter
            if "none" in (self.solver, self.zero_init) and not is_trained:
                raise UsageError(
                    "with solver or zero_init 'none', the residual must be trained: set "
                    "calibration or finetune_adapter"
                )

    settings: Settings
    # The rows of the paper's ablation.
    variants = {  # noqa: RUF012
        "decoupled": "adagauss",
        "no_anchor": dict(solver="none", zero_init="none", finetune_adapter=True),
        "finetuned": dict(finetune_adapter=True),
        "full": {},
    }

    def later_phases(self, phase: Phase) -> list[Phase]:
        own, (phase,) = self.settings, super().later_phases(phase)
        joint = phase.replace(
            frozen=() if own.trains_residual else ("method.residual",),
            refreshes=own.refreshes if _has_anchor(own) else 0,
        )
        if not own.finetune_adapter:
            return [joint]
        adapter = phase.replace(
            name="adapter",
            epochs=max(phase.epochs // 2, 1),
            frozen=("network", "head", "method.distiller"),
            frozen_statistics=True,
            anti_collapse=0.0,
            refreshes=1 if _has_anchor(own) else 0,
        )
        rate = dict(learning_rate=own.finetune_learning_rate, milestones=own.finetune_milestones)
        return [joint, adapter.with_optimizer(**rate, method_rate_factor=1.0, cosine_epochs=0)]

    def init_memory(self, setup: Setup) -> ClassGaussians:
        row, label = np.zeros((1, setup.feature_dim), np.float32), np.zeros(1, np.int32)
        fit = functools.partial(
            fitted, setup.num_classes, self.settings.covariance, self.settings.rank
        )
        return zeros_like(jax.eval_shape(fit, row, label))

    def init_params(self, setup: Setup) -> Params:
        residual = self.fresh_map(jax.random.fold_in(setup.key, 1), setup.feature_dim)
        for layer in _ZEROED_LAYERS[self.settings.zero_init]:
            residual[layer] = optax.tree.zeros_like(residual[layer])
        return super().init_params(setup) | {"residual": residual}

    def start_task(self, task: CurrentTask[ClassGaussians]) -> Transporting:
        # With no solver the anchor stays zero, and the residual is the whole adapter.
        dim = task.memory.means.shape[1]
        return Transporting(task.memory, transport.AffineMap(jnp.zeros((dim, dim)), jnp.zeros(dim)))

    def start_epoch(self, task: CurrentTask[Transporting]) -> Transporting:
        """Fits an anchor to one shuffled, augmented pass over the task's full batches."""
        own, seed, size = self.settings, task.seed_for(f"anchor {task.epoch}"), task.batch_size
        limit = own.max_batches * size
        count = min(limit, max(len(task.labels) // size, 1) * size)
        rows = np.random.RandomState(seed).permutation(len(task.labels))[:count]
        padded = np.arange(min(limit, task.capacity))  # Tasks of any size share one solve.
        old, new = (
            task.features(old=is_old, augmented=True, rows=rows, seed=seed)[padded % len(rows)]
            for is_old in (True, False)
        )
        anchor = jitted(_fit_anchor, own.solver)(old, new, own.rho, padded < len(rows))
        if task.epoch:
            anchor = transport.update_anchor(
                task.memory.anchor, anchor, momentum=own.anchor_momentum
            )
        return task.memory._replace(anchor=anchor)

    def loss(self, batch: Batch[Transporting]) -> Terms:
        """Returns the paper's L_CE and L_top. The paper has only the first two terms of that."""
        if batch.phase.name == "adapter":
            return self._adapter_loss(batch)
        own, anchor, stop = self.settings, batch.memory.anchor, jax.lax.stop_gradient
        old, new, mask = batch.old_features, batch.features, batch.mask
        distiller = functools.partial(feature_map, batch.params["distiller"])
        residual = functools.partial(feature_map, batch.params["residual"])
        restored, correction = distiller(new), residual(old)
        adapted = anchor(old) + correction

        def pairwise(features: jax.Array, reference: jax.Array, draw: int) -> Weighted:
            rows = _subsample(jax.random.fold_in(batch.key, draw), mask, own.pairwise_rows)
            return Weighted(own.pairwise, losses.cosine_gram_loss(features, reference, where=rows))

        terms = super().loss(batch)
        if is_on(own.calibration):
            error = losses.residual_calibration_loss(correction, old, new, anchor, where=mask)
            terms["calibration"] = Weighted(own.calibration, error)
        if is_on(own.cycle):
            there = residual(stop(restored))
            error = losses.residual_calibration_loss(there, restored, new, anchor, where=mask)
            terms["cycle_new"] = Weighted(own.cycle, error)
            error = losses.manifold_anchoring_loss(distiller(stop(adapted)), old, where=mask)
            terms["cycle_old"] = Weighted(own.cycle, error)
        if is_on(own.pairwise):
            terms["pairwise_new"] = pairwise(adapted, new, 0)
            terms["pairwise_old"] = pairwise(restored, old, 1)
        return terms

    def _adapter_loss(self, batch: Batch[Transporting]) -> Terms:
        own, anchor, mask = self.settings, batch.memory.anchor, batch.mask
        old, new = batch.old_features, jax.lax.stop_gradient(batch.features)
        correction = feature_map(batch.params["residual"], old)
        error = losses.residual_calibration_loss(correction, old, new, anchor, where=mask)
        adapted = anchor(old) + correction
        collapse = losses.anti_collapse_loss(adapted, beta=own.anti_collapse_beta, where=mask)
        return {"calibration": error, "anti_collapse": Weighted(own.anti_collapse, collapse)}

    def end_task(self, task: CurrentTask[ClassGaussians | Transporting]) -> ClassGaussians:
        """Moves the old classes' Gaussians, and fits those of the new classes."""
        own, old = self.settings, task.memory
        new = task_gaussians(task, own.covariance, own.rank)
        if isinstance(old, Transporting):  # An update with no epochs moves nothing.
            seed = task.seed_for("push")
            old = jitted(_transported, own.num_samples)(old, task.params["residual"], seed)
        return new if task.old_network is None else jitted(gaussians.merge_gaussians)(old, new)

    def scores(self, query: Query[ClassGaussians]) -> jax.Array:
        return -self.distances(query.memory, query.features)

    def distances(self, classes: ClassGaussians, features: jax.Array) -> jax.Array:
        own = self.settings
        if own.covariance == "diagonal" and own.normalize and not own.weigh_diagonal:
            classes = classes._replace(covariances=jax.tree.map(jnp.ones_like, classes.covariances))
        return gaussians.class_distances(
            features, classes, shrinkage=own.shrinkage, normalize=own.normalize
        )


class GatfReleased(Gatf):
    """`Gatf` as its authors' code has it, which differs from their paper.

    Paper:
      Xu and Krawczyk, 2026.

    Stores:
      Class Gaussians: C(d² + d + 1).

    Example:
      model = spma_jax.fit(GatfReleased(), x, y).update(x_new, y_new)
    """

    class Settings(Gatf.Settings):
        solver = "ridge"
        zero_init = "both"
        cycle = 2.0
        pairwise = 0.05


class AdaGauss(Gatf):
    """`Gatf` with no anchor: an MLP that is fitted after each task moves the old classes.

    Paper:
      Rypeść et al., 2024.

    Stores:
      Class Gaussians: C(d² + d + 1).

    Example:
      model = spma_jax.fit(AdaGauss(), x, y).update(x_new, y_new)
    """

    class Settings(Gatf.Settings):
        solver = zero_init = "none"
        anchoring = 10.0
        calibration = 0.0
        finetune_adapter = True

    holdout_examples = 0


def _fit_anchor(
    solver: str, old: jax.Array, new: jax.Array, rho: float, where: jax.Array
) -> transport.AffineMap:
    return transport.fit_anchor(old, new, rho=rho, solver=solver, where=where)


def _transported(
    samples: int, memory: Transporting, residual: Params, seed: jax.Array
) -> ClassGaussians:
    def adapter(old: jax.Array) -> jax.Array:
        return memory.anchor(old) + feature_map(residual, old)

    return gaussians.push_gaussians(
        jax.random.key(seed), memory.classes, adapter, num_samples=samples
    )


def _subsample(key: jax.Array, mask: jax.Array, count: int) -> jax.Array:
    """Returns a mask of `count` random rows of `mask`, or of them all if it has no more."""
    shuffled = jax.random.permutation(key, len(mask))
    return mask.at[shuffled].set(mask[shuffled] & (jnp.cumsum(mask[shuffled]) <= count))
