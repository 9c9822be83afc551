"""Makes a step's batch, and the gradients of a method's loss on it."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from spma_jax import losses
from spma_jax.data.dataset import View
from spma_jax.method import (
    Batch,
    Draw,
    Gradients,
    Network,
    Params,
    Phase,
    ReplayStep,
    Weighted,
    calls,
)
from spma_jax.method.calls import Traced
from spma_jax.method.contexts import Memory
from spma_jax.method.phases import TURNS
from spma_jax.networks.architectures import Architecture, training_pass
from spma_jax.networks.layers import Training
from spma_jax.settings.fields import is_on
from spma_jax.training.replay import StoredExamples
from spma_jax.training.step import Objective, Terms
from spma_jax.training.task import Step

Rows = tuple[jax.Array, jax.Array, jax.Array]  # this device's inputs, labels and mask


class Constants(NamedTuple, Generic[Memory]):
    """The arrays that a step reads, and does not change."""

    old_classes: np.ndarray
    new_classes: np.ndarray
    old_network: Network | None
    fast_old_network: Network | None  # which gives the same features
    memory: Memory
    replay: StoredExamples | None


class MethodObjective(Objective):
    """The loss and the optimizer of a method, in one phase."""

    traced: Traced
    phase: Phase
    architecture: Architecture
    view: View | None  # of the stored examples
    steps: int  # 0 unless the optimizer may read it, so that tasks of any size share a step

    def optimizer(self) -> optax.GradientTransformation:
        return calls.call(self.traced.method, "make_optimizer", self.phase, self.steps)

    def gradients(
        self, params: Params, batch_stats: Params, constants: Constants, step: Step
    ) -> tuple[Params, Terms, Params]:
        def total(params: Params) -> tuple[jax.Array, tuple[Terms, Params]]:
            batch, new_stats = self.batch(params, batch_stats, constants, step)
            terms = self.terms(batch)
            summed = jnp.asarray(sum(weight * value for weight, value in terms.values()))
            return summed, (
                {name: t.value for name, t in terms.items()} | {"total": summed},
                new_stats,
            )

        def of(loss: Callable[[Batch], jax.Array]) -> Params:
            found = jax.grad(lambda own: loss(self.batch(own, batch_stats, constants, step)[0]))
            return jax.lax.pmean(found(params), step.axis_name or ())

        gradients, (terms, new_stats) = jax.grad(total, has_aux=True)(params)
        given = Gradients(jax.lax.pmean(gradients, step.axis_name or ()), of, constants.memory)
        return calls.call(self.traced.method, "change_gradients", given), terms, new_stats

    def terms(self, batch: Batch) -> dict[str, Weighted]:
        terms, phase = calls.loss_terms(self.traced.method, batch), self.phase
        if is_on(phase.anti_collapse):
            beta = phase.anti_collapse_beta
            collapse = losses.anti_collapse_loss(batch.features, beta=beta, where=batch.mask)
            terms["anti_collapse"] = Weighted(phase.anti_collapse, collapse)
        return terms

    def batch(
        self, params: Params, batch_stats: Params, constants: Constants, step: Step
    ) -> tuple[Batch, Params]:
        """Returns what `loss` is given, and BatchNorm's new statistics."""
        phase, stored, old = self.phase, constants.replay, constants.fast_old_network
        weights = {name: params[name] for name in ("network", "head")}
        network = Network(weights, batch_stats, self.architecture)
        draw = self._draw(constants, step)
        parts = [self._new_rows(step, len(constants.new_classes))]
        if stored is not None and draw is not None:
            parts.append(self._replayed_rows(step, stored, draw))
        # In one pass, so that BatchNorm sees the replayed examples beside the new ones.
        inputs, labels, mask = map(jnp.concatenate, zip(*parts, strict=True))
        training = None if phase.frozen_statistics else Training(mask, step.axis_name)
        features, batch_stats = training_pass(network, inputs, training, step.dropout_key())
        if phase.warmup_epochs:
            warming_up = step.epoch < phase.warmup_epochs
            features = jnp.where(warming_up, jax.lax.stop_gradient(features), features)

        old_classes, new_classes = (jnp.tile(each, phase.turns) for each in constants[:2])
        make_batch = functools.partial(
            Batch,
            old_classes=old_classes,
            new_classes=new_classes,
            network=network,
            old_network=constants.old_network or network,
            memory=constants.memory,
            params=params.get("method", {}),
            key=jax.random.fold_in(step.task_key, step.index),
            epoch=step.epoch,
            phase=phase,
        )

        def batch_of(rows: slice, classes: jax.Array, known: jax.Array | None = None) -> Batch:
            def old_features() -> jax.Array:
                assert old is not None
                return step.gather(old.features(inputs[rows])) if known is None else known

            own, own_labels, is_real = step.gather((features[rows], labels[rows], mask[rows]))
            made = make_batch(own, network.logits(own), own_labels, is_real, old_features, classes)
            return replace(
                made, _intermediates=lambda: step.gather(network.intermediates(inputs[rows]))
            )

        seen, count = old_classes | new_classes, len(parts[0][0])
        batch = batch_of(slice(count), seen if phase.softmax_over == "seen" else new_classes)
        if stored is not None and draw is not None:
            logits = None if stored.logits is None else jnp.asarray(stored.logits)[draw.rows]
            replay = batch_of(slice(count, None), seen, draw.old_features)
            batch = replace(batch, replay=replace(replay, stored_logits=logits))
        return batch, batch_stats

    def _new_rows(self, step: Step, classes: int) -> Rows:
        inputs, labels, mask = step.inputs, step.share(step.labels), step.share(step.mask)
        if not self.phase.rotation:
            return inputs, labels, mask
        return *quarter_turns(inputs, labels, classes), jnp.tile(mask, TURNS)

    def _draw(self, constants: Constants, step: Step) -> Draw | None:
        if constants.replay is None:
            return None
        count, key = jnp.asarray(constants.replay.count), step.key("replay")
        given = ReplayStep(count, step.index, key, step.task_key, constants.memory)
        return calls.call(self.traced.method, "draw_replay", given)

    def _replayed_rows(self, step: Step, stored: StoredExamples, draw: Draw) -> Rows:
        data, rows = stored.data(self.view), step.share(draw.rows)
        data = data.unaugmented() if draw.augmentation_key is None else data
        inputs = data.load(rows, draw.augmentation_key)
        if draw.transform and self.view:
            inputs = jax.vmap(draw.transform)(inputs, step.share(jnp.arange(len(draw.rows))))
        return inputs, data.labels[rows], step.share(draw.mask)


def quarter_turns(
    images: jax.Array, labels: jax.Array, classes: int
) -> tuple[jax.Array, jax.Array]:
    """Returns each image in all four turns. Turn k of class y has the label y + k * classes."""
    images = jnp.concatenate([jnp.rot90(images, turn, (1, 2)) for turn in range(TURNS)])
    return images, jnp.concatenate([labels + turn * classes for turn in range(TURNS)])
