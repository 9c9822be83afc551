"""How GATF trains a later task: the network, and with it a map from old features to new."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax

from spma_jax import losses, transport
from spma_jax.config.incremental import TransportPreset, TransportSettings
from spma_jax.methods.new_classes import (
    NewClasses,
    embed,
    for_prediction,
    fresh_params,
    network_only,
)
from spma_jax.models.embedding import Embedding, FeatureMap
from spma_jax.training.inference import map_rows
from spma_jax.training.procedure import Learner, Report, Step, Task, derive_seed

MAPS = ("distiller", "residual")

_ZEROED_LAYERS = {"none": (), "last": ("last",), "both": ("first", "last")}
_fit_anchor = jax.jit(transport.fit_anchor, static_argnames="solver")


@dataclass(frozen=True)
class Gatf(NewClasses):
    """Adds a distiller (new features to old) and an adapter (old to new): anchor plus residual."""

    preset: TransportPreset
    settings: TransportSettings

    def start_task(self, previous: Learner | None, task: Task) -> Learner:
        assert previous is not None
        learner, dim = super().start_task(previous, task), self.network.feature_dim
        maps = {
            name: fresh_params(self._map, dim, derive_seed(int(task.seed), name)) for name in MAPS
        }
        for layer in _ZEROED_LAYERS[self.preset.zero_init]:
            maps["residual"][layer] = optax.tree.zeros_like(maps["residual"][layer])
        # With no solver the anchor stays zero, and the residual is the whole adapter.
        anchor = transport.AffineMap(jnp.zeros((dim, dim)), jnp.zeros(dim))
        memory = {**learner.memory, "old": network_only(previous), "anchor": anchor}
        return Learner(learner.params | maps, learner.batch_stats, memory)

    def memory_for_steps(self, memory: Any) -> Any:
        return memory | {"old": for_prediction(self.network, memory["old"])}

    def is_frozen(self, name: str, epoch: jax.Array) -> Any:
        if name == "residual":
            return not self.preset.trains_residual
        return super().is_frozen(name, epoch)

    def acts_before(self, epoch: int, task: Task) -> bool:
        return self.preset.solver != "none" and self.refreshes_anchor(epoch, task.epochs)

    def start_epoch(self, learner: Learner, task: Task, epoch: int) -> Learner:
        anchor = self._solve(learner, task, epoch)
        if epoch:
            momentum = self.settings.momentum
            anchor = transport.update_anchor(learner.memory["anchor"], anchor, momentum=momentum)
        return learner.replace(memory=learner.memory | {"anchor": anchor})

    def refreshes_anchor(self, epoch: int, epochs: int) -> bool:
        return epoch * self.settings.refreshes % epochs < self.settings.refreshes

    def loss(self, learner: Learner, step: Step) -> tuple[jax.Array, Report]:
        total, report, new = self.loss_and_features(learner, step)
        old = step.gather(self.predict(learner.memory["old"], step.inputs))
        key = jax.random.fold_in(step.task_key, step.index)
        terms = self.transport_terms(learner, old, new, step.mask, key)
        total += sum(self.weight(name) * term for name, term in terms.items())
        return total, report._replace(terms=report.terms | terms)

    def transport_terms(
        self, learner: Learner, old: jax.Array, new: jax.Array, mask: jax.Array, key: jax.Array
    ) -> dict[str, jax.Array]:
        """The terms of the paper's L_top whose weight is not zero, on the whole batch."""
        anchor, stop = learner.memory["anchor"], jax.lax.stop_gradient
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
        return {name: term() for name, term in terms.items() if self.weight(name)}

    def weight(self, term: str) -> float:
        return getattr(self.preset, term.split("_")[0])

    def adapt(self, learner: Learner, old: jax.Array) -> jax.Array:
        """Where the old network's features lie under the current one."""
        return learner.memory["anchor"](old) + self._apply(learner, "residual", old)

    def _solve(self, learner: Learner, task: Task, epoch: int) -> transport.AffineMap:
        """Fits an anchor to one shuffled, augmented pass over the task's full batches."""
        seed = derive_seed(int(task.seed), f"anchor {epoch}")
        limit = self.settings.max_batches * task.batch_size
        count = min(limit, task.steps_per_epoch * task.batch_size)
        rows = np.random.RandomState(seed).permutation(task.rows)[:count]
        networks = learner.memory["old"], network_only(learner)
        pairs = [map_rows(embed, self.network, each, task.train, rows, seed) for each in networks]
        # Padding gives tasks of any size one compiled solve.
        padded = np.arange(min(limit, len(task.train.labels)))
        old, new = (features[padded % len(rows)] for features in pairs)
        options = dict(rho=self.settings.rho, solver=self.preset.solver, where=padded < len(rows))
        if len(rows) > self.network.feature_dim:
            return _fit_anchor(old, new, **options)
        # So few rows span only some directions. The smallest map would flatten the old classes
        # in the others, where the smallest drift leaves them be.
        drift = _fit_anchor(old, new - old, **options)
        return drift._replace(matrix=drift.matrix + jnp.eye(self.network.feature_dim))

    def _apply(self, learner: Learner, name: str, features: jax.Array) -> jax.Array:
        return cast(jax.Array, self._map.apply({"params": learner.params[name]}, features))

    @property
    def _map(self) -> FeatureMap:
        return FeatureMap(self.settings.expansion * self.network.feature_dim)


@dataclass(frozen=True)
class AdapterFinetuning(Gatf):
    """After `Gatf`: solves the anchor afresh, and trains the residual alone."""

    def start_task(self, previous: Learner | None, task: Task) -> Learner:
        assert previous is not None
        return previous

    def is_frozen(self, name: str, epoch: jax.Array) -> Any:
        return name != "residual"

    def refreshes_anchor(self, epoch: int, epochs: int) -> bool:
        return epoch == 0

    def loss(self, learner: Learner, step: Step) -> tuple[jax.Array, Report]:
        old, new = step.gather(_feature_pairs(self.network, learner, step.inputs))
        residual, anchor = self._apply(learner, "residual", old), learner.memory["anchor"]
        error = losses.residual_calibration_loss(residual, old, new, anchor, where=step.mask)
        collapse = self.collapse(anchor(old) + residual, step.mask)
        terms = {"calibration": error, "anti_collapse": collapse}
        return error + self.anti_collapse * collapse, Report(terms, learner.batch_stats)


def _feature_pairs(
    network: Embedding, learner: Learner, inputs: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The old and the current network's features, with no gradient."""
    pair = embed(network, learner.memory["old"], inputs), embed(network, learner, inputs)
    return jax.lax.stop_gradient(pair)


def _subsample(key: jax.Array, mask: jax.Array, count: int) -> jax.Array:
    """A mask of `count` random rows of `mask`, or of them all if it has no more."""
    shuffled = jax.random.permutation(key, len(mask))
    return mask.at[shuffled].set(mask[shuffled] & (jnp.cumsum(mask[shuffled]) <= count))
