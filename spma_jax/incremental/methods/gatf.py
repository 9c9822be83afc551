"""GATF, the Geometry-Anchored Transport Framework (arXiv 2606.25347).

Each class is stored as a Gaussian. While a later task changes the network, an *adapter* learns
where the old features have gone: an affine *anchor*, solved in closed form, plus an MLP, the
*residual*. A second MLP, the *distiller*, recovers the old features from the new, and so holds
the network back. After the task, the old Gaussians are moved through the adapter.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax

from spma_jax import gaussians, losses, transport
from spma_jax.experiment.plan import MethodPlan
from spma_jax.incremental import task_training
from spma_jax.incremental.strategy import IncrementalMethodSettings, Strategy
from spma_jax.incremental.task_training import TaskTraining, embed, fresh_params, network_only
from spma_jax.networks.architectures import Embedding, FeatureMap, Head
from spma_jax.networks.backbones import build_backbone
from spma_jax.networks.layers import HE_FAN_OUT
from spma_jax.settings.fields import CountOrZero, Weight, one_of
from spma_jax.settings.incremental import ClassifierSettings, TransportSettings
from spma_jax.system.errors import UsageError
from spma_jax.training.inference import map_rows
from spma_jax.training.procedure import Learner, Report, Step, Task, zeros_like
from spma_jax.training.programs import is_on, jitted

_MAPS = ("distiller", "residual")
_ZEROED_LAYERS = {"none": (), "last": ("last",), "both": ("first", "last")}
_ANCHOR_FIELDS = ("transport.rho", "transport.momentum", "transport.refreshes", "transport.max_")


class GatfSettings(IncrementalMethodSettings):
    holdout_examples: CountOrZero = 100
    solver: Annotated[str, one_of("sylvester", "ridge", "none")] = "sylvester"  # Of the anchor.
    zero_init: Annotated[str, one_of(*_ZEROED_LAYERS)] = "last"  # The residual's zeroed layers.
    anchoring: Weight = 5.0  # The weight of the distiller's error.
    calibration: Weight = 5.0  # The weight of the adapter's error.
    cycle: Weight = 0.0  # The weight of the two round trips through both maps.
    pairwise: Weight = 0.0  # The weight of the two terms on cosine similarities.
    finetune_adapter: bool = False  # Trains the residual alone, after each task.

    counters_drift = adds_to_known_classes = True

    @property
    def trains_residual(self) -> bool:
        """Whether the residual trains together with the network."""
        return any(map(is_on, (self.calibration, self.cycle, self.pairwise)))

    def _variants(self, presets: Any) -> dict[str, "GatfSettings"]:
        """The rows of the paper's ablation."""
        return {
            "decoupled": replace(
                presets.adagauss, holdout=self.holdout, holdout_examples=self.holdout_examples
            ),
            "no_anchor": replace(self, solver="none", zero_init="none", finetune_adapter=True),
            "finetuned": replace(self, finetune_adapter=True),
            "full": self,
        }

    def _unread(self, settings: Any) -> tuple[str, ...]:
        return (
            *super()._unread(settings),
            *_ANCHOR_FIELDS * (self.solver == "none"),
            *("transport.pairwise_rows",) * (not self.pairwise),
            *("transport.finetune_",) * (not self.finetune_adapter),
            *("classifier.rank",) * (settings.classifier.covariance != "low_rank"),
        )

    def strategy(self, plan: MethodPlan, shape: tuple[int, ...], num_classes: int) -> "Gatf":
        # Old classes must not be moved through a constant or a random map.
        if self.solver == "none" and self.zero_init == "both":
            raise UsageError(f"solver=none and zero_init=both make {plan.name}'s adapter constant")
        is_trained = self.trains_residual or self.finetune_adapter
        if "none" in (self.solver, self.zero_init) and not is_trained:
            raise UsageError(
                f"{plan.name} has solver or zero_init 'none', so its residual must be trained: set "
                "its calibration or finetune_adapter"
            )
        first, later = self.trainings(plan.settings, shape, num_classes)
        return Gatf(first, later, first.network, plan.settings.classifier)

    def trainings(
        self, settings: Any, shape: tuple[int, ...], num_classes: int
    ) -> tuple[TaskTraining, tuple[TaskTraining, ...]]:
        """How the first task is trained, and the phases of each later one."""
        network = Embedding(build_backbone(settings, shape, HE_FAN_OUT), settings.model.feature_dim)
        plain = TaskTraining.of(settings, network, Head(), num_classes, settings.anti_collapse)
        first = plain.for_first_task(settings, settings.rotation and len(shape) > 1)
        optimizer, given = plain.optimizer_settings, settings.transport
        factors = (*optimizer.rate_factors, *((name, given.rate_factor) for name in _MAPS))
        fields: dict[str, Any] = vars(plain) | {"preset": self, "settings": given}
        fields["optimizer_settings"] = replace(optimizer, rate_factors=factors)
        later = GatfTraining(**fields)
        if not self.finetune_adapter:
            return first, (later,)
        rate, milestones = given.finetune_learning_rate, given.finetune_milestones
        optimizer = replace(optimizer, learning_rate=rate, milestones=milestones, rate_factors=())
        optimizer = replace(optimizer, cosine_epochs=0)
        fields |= {"optimizer_settings": optimizer, "epochs": max(settings.epochs // 2, 1)}
        return first, (later, AdapterFinetuning(**fields))


GATF = GatfSettings()
# The authors' code differs from their paper in these.
GATF_RELEASED = GatfSettings(solver="ridge", zero_init="both", cycle=2.0, pairwise=0.05)


class GatfMemory(NamedTuple):
    in_task: Any  # a mask of the task's classes
    old: Learner  # the network as the task began
    anchor: transport.AffineMap


@dataclass(frozen=True, kw_only=True)
class GatfTraining(TaskTraining):
    """Trains a later task's network together with the distiller and the residual."""

    preset: GatfSettings
    settings: TransportSettings

    def start_task(self, previous: Learner | None, task: Task) -> Learner[GatfMemory]:
        assert previous is not None
        learner, dim = super().start_task(previous, task), self.network.feature_dim
        maps = {n: fresh_params(self._map, dim, task.seed_for(n)) for n in _MAPS}
        for layer in _ZEROED_LAYERS[self.preset.zero_init]:
            maps["residual"][layer] = optax.tree.zeros_like(maps["residual"][layer])
        # With no solver the anchor stays zero, and the residual is the whole adapter.
        anchor = transport.AffineMap(jnp.zeros((dim, dim)), jnp.zeros(dim))
        memory = GatfMemory(learner.memory.in_task, network_only(previous), anchor)
        return Learner(learner.params | maps, learner.batch_stats, memory)

    def acts_before(self, epoch: int, task: Task) -> bool:
        return self.preset.solver != "none" and self.refreshes_anchor(epoch)

    def refreshes_anchor(self, epoch: int) -> bool:
        return epoch * self.settings.refreshes % self.epochs < self.settings.refreshes

    def start_epoch(self, learner: Learner[GatfMemory], task: Task, epoch: int) -> Learner:
        anchor, momentum = self._solve_anchor(learner, task, epoch), self.settings.momentum
        if epoch:
            anchor = transport.update_anchor(learner.memory.anchor, anchor, momentum=momentum)
        return learner.replace(memory=learner.memory._replace(anchor=anchor))

    def _solve_anchor(self, learner: Learner, task: Task, epoch: int) -> transport.AffineMap:
        """Fits an anchor to one shuffled, augmented pass over the task's full batches."""
        seed = task.seed_for(f"anchor {epoch}")
        limit = self.settings.max_batches * task.batch_size
        count = min(limit, task.steps_per_epoch * task.batch_size)
        rows = np.random.RandomState(seed).permutation(task.rows)[:count]
        networks = learner.memory.old, network_only(learner)
        pairs = [map_rows(embed, self.network, each, task.train, rows, seed) for each in networks]
        # Padding gives tasks of any size one compiled solve.
        padded = np.arange(min(limit, len(task.train.labels)))
        old, new = (features[padded % len(rows)] for features in pairs)
        fit = jitted(_fit_anchor, self.preset.solver)
        return fit(old, new, self.settings.rho, padded < len(rows))

    def memory_for_steps(self, memory: GatfMemory) -> GatfMemory:
        return memory._replace(old=jitted(task_training.for_prediction, self.network)(memory.old))

    def is_frozen(self, name: str, epoch: jax.Array) -> Any:
        if name == "residual":
            return not self.preset.trains_residual
        return super().is_frozen(name, epoch)

    def loss(self, learner: Learner[GatfMemory], step: Step) -> tuple[jax.Array, Report]:
        """The paper's L_CE + L_ac + lambda L_top."""
        total, report, new = self.loss_and_features(learner, step)
        old = step.gather(embed(self.network, learner.memory.old, step.inputs))
        key = jax.random.fold_in(step.task_key, step.index)
        terms = self.transport_terms(learner, old, new, step.mask, key)
        total += sum(self.weight(name) * term for name, term in terms.items())
        return total, report._replace(terms=report.terms | terms)

    def transport_terms(
        self, learner: Learner, old: jax.Array, new: jax.Array, mask: jax.Array, key: jax.Array
    ) -> dict[str, jax.Array]:
        """The terms of L_top whose weight is not zero. The paper has only the first two."""
        anchor, stop = learner.memory.anchor, jax.lax.stop_gradient
        restored = self._apply(learner, "distiller", new)
        residual = self._apply(learner, "residual", old)
        adapted = anchor(old) + residual

        def pairwise(features: jax.Array, reference: jax.Array, draw: int) -> jax.Array:
            rows = _subsample(jax.random.fold_in(key, draw), mask, self.settings.pairwise_rows)
            return losses.cosine_gram_loss(features, reference, where=rows)

        terms: dict[str, Callable[[], jax.Array]] = {
            "anchoring": lambda: losses.manifold_anchoring_loss(restored, old, where=mask),
            "calibration": lambda: losses.residual_calibration_loss(
                residual, old, new, anchor, where=mask
            ),
            "cycle_new": lambda: losses.residual_calibration_loss(
                self._apply(learner, "residual", stop(restored)), restored, new, anchor, where=mask
            ),
            "cycle_old": lambda: losses.manifold_anchoring_loss(
                self._apply(learner, "distiller", stop(adapted)), old, where=mask
            ),
            "pairwise_new": lambda: pairwise(adapted, new, 0),
            "pairwise_old": lambda: pairwise(restored, old, 1),
        }
        return {name: term() for name, term in terms.items() if is_on(self.weight(name))}

    def weight(self, term: str) -> float:
        return getattr(self.preset, term.split("_")[0])

    def adapt(self, learner: Learner[GatfMemory], old: jax.Array) -> jax.Array:
        """The adapter: where the old network's features lie under the current one."""
        return learner.memory.anchor(old) + self._apply(learner, "residual", old)

    def _apply(self, learner: Learner, name: str, features: jax.Array) -> jax.Array:
        return cast(jax.Array, self._map.apply({"params": learner.params[name]}, features))

    @property
    def _map(self) -> FeatureMap:
        return FeatureMap(self.settings.expansion * self.network.feature_dim)


class AdapterFinetuning(GatfTraining):
    """An optional second phase, which solves the anchor afresh and trains the residual alone."""

    folder: ClassVar[str] = "adapter"

    def start_task(self, previous: Any, task: Task) -> Learner[GatfMemory]:
        return previous

    def is_frozen(self, name: str, epoch: jax.Array) -> Any:
        return name != "residual"

    def refreshes_anchor(self, epoch: int) -> bool:
        return epoch == 0

    def loss(self, learner: Learner[GatfMemory], step: Step) -> tuple[jax.Array, Report]:
        pair = [embed(self.network, each, step.inputs) for each in (learner.memory.old, learner)]
        old, new = step.gather(jax.lax.stop_gradient(pair))
        residual, anchor = self._apply(learner, "residual", old), learner.memory.anchor
        error = losses.residual_calibration_loss(residual, old, new, anchor, where=step.mask)
        collapse = self.collapse(anchor(old) + residual, step.mask)
        terms = {"calibration": error, "anti_collapse": collapse}
        return error + self.anti_collapse * collapse, Report(terms, learner.batch_stats)


@dataclass(frozen=True)
class Gatf(Strategy):
    """After each task, moves the old classes' Gaussians and fits those of the new classes."""

    classifier: ClassifierSettings

    def end_task(self, trained: Learner, before: Learner | None, task: Task) -> Learner:
        classes = task_training.task_gaussians(self.network, trained, task, **self._form)
        if before is not None:
            moved, seed = before.memory, task.seed_for("push")
            if trained is not before:  # An update with no epochs moves nothing.
                moved = jitted(_transport, self.later[-1])(trained, moved, seed)
            classes = jitted(gaussians.merge_gaussians)(moved, classes)
        return network_only(trained, classes)

    def scores(self, model: Learner[gaussians.ClassGaussians], inputs: jax.Array) -> jax.Array:
        return -self.distances(model.memory, self.features(model, inputs))

    def distances(self, classes: Any, features: jax.Array) -> jax.Array:
        given = self.classifier
        if given.covariance == "diagonal" and given.normalize and not given.weigh_diagonal:
            classes = classes._replace(covariances=jax.tree.map(jnp.ones_like, classes.covariances))
        return gaussians.class_distances(
            features, classes, shrinkage=given.shrinkage, normalize=given.normalize
        )

    def blank_memory(self) -> gaussians.ClassGaussians:
        row, label = np.zeros((1, self.network.feature_dim), np.float32), np.zeros(1, np.int32)
        fit = functools.partial(gaussians.fit_gaussians, **self._form)
        return zeros_like(jax.eval_shape(fit, row, label))

    @property
    def _form(self) -> dict[str, Any]:
        covariance, rank = self.classifier.covariance, self.classifier.rank
        return {"num_classes": self.first.num_classes, "covariance": covariance, "rank": rank}


def _fit_anchor(solver: Any, old: Any, new: Any, rho: Any, where: Any) -> transport.AffineMap:
    return transport.fit_anchor(old, new, rho=rho, solver=solver, where=where)


def _transport(
    training: GatfTraining, trained: Learner, classes: gaussians.ClassGaussians, seed: jax.Array
) -> gaussians.ClassGaussians:
    adapter, samples = functools.partial(training.adapt, trained), training.settings.num_samples
    return gaussians.push_gaussians(jax.random.key(seed), classes, adapter, num_samples=samples)


def _subsample(key: jax.Array, mask: jax.Array, count: int) -> jax.Array:
    """A mask of `count` random rows of `mask`, or of them all if it has no more."""
    shuffled = jax.random.permutation(key, len(mask))
    return mask.at[shuffled].set(mask[shuffled] & (jnp.cumsum(mask[shuffled]) <= count))
