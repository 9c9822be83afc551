"""SPMA, Support-Preserving Manifold Assimilation: equations 1 and 2 of its paper.

A student starts as a copy of the teacher, and learns the new data. Each step also replays a few
exemplars, which the paper and the names here call *anchors*. On those the student must keep the
teacher's predictions and the geometry of its features. Plain fine-tuning, replay and DER++ are
other weights of this loss.
"""

from typing import NamedTuple, cast

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from spma_jax import losses
from spma_jax.charts import ChartMemory, build_chart_memory, select_anchors
from spma_jax.data.augment.image_ops import random_crop
from spma_jax.method import (
    AdamW,
    Batch,
    CurrentTask,
    Draw,
    Method,
    Network,
    Phase,
    ReplayStep,
    Terms,
    is_on,
    shared,
)
from spma_jax.methods._shared import schedules
from spma_jax.methods._shared.retention import RetentionSettings, anchor_terms, scheduled
from spma_jax.settings.fields import (
    Count,
    CountOrZero,
    Fraction,
    NonNegative,
    Positive,
    Rate,
    Weight,
    share_of,
)
from spma_jax.system.errors import DivergedError, UsageError

_REPLAY_TERMS = ("anchor", "distillation", "logit_matching", "geometry", "smoothness", "chart")
_SECOND_DRAW = 2**31 - 2  # past any count of passes over the anchors
_JITTER_DRAW = _SECOND_DRAW - 1


class Anchors(NamedTuple):
    """The stored examples that are replayed."""

    rows: chex.Array  # The selection can fall short of its budget, and is then padded.
    count: chex.Array  # without that padding
    features: chex.Array  # the teacher's


class Teaching(NamedTuple):
    """What the teacher made of the stored examples. It lasts for one shift."""

    charts: ChartMemory | None = None
    anchors: Anchors | None = None


class SpmaOg(Method):
    """Fine-tunes on shifted data, and keeps the old geometry of the features on stored examples.

    It is the SPMA paper's main form, and the base of every shift method.

    Paper:
      Kobs, 2026.

    Stores:
      Exemplars.

    Example:
      model = spma_jax.fit(SpmaOg(), x, y).update(x_shifted, y_shifted)
    """

    class Settings(RetentionSettings):
        replay: CountOrZero = 512  # How many of the exemplars are replayed.
        # The weight of DER++'s squared error of the exemplars' logits.
        logit_matching: Weight = 0.0
        l2_sp: Weight = 0.0  # The weight of half the squared distance from the teacher's weights.
        continuation: Weight = 0.0  # The weight of `continuation_loss` on the new data.
        support: Weight = 0.0  # The weight of `support_loss` on the new data.
        rate_factor: Rate = 1.0  # Multiplies `learning_rate`.
        # Lets the learning rate rise briefly, and then fall linearly to zero.
        falling_rate: bool = False
        muon: bool = False  # Trains the convolution kernels by Muon.
        # How far an exemplar's image may move, as a fraction of its side.
        anchor_jitter: Fraction = 0.0
        # The fraction of the steps in which the head first trains alone.
        probe_share: Fraction = 0.0
        probe_rate_factor: Rate = 10.0  # Multiplies the head's learning rate in those steps.
        teacher_share: Fraction = 0.0  # Blends so much of the teacher's weights into the result.

        feature_dim: Count = shared("model.feature_dim", 128)
        anchors_per_class: Count = shared("anchors.per_class")
        replay_batch_size: Count = shared("anchors.batch_size", when=lambda s: s.replay)
        num_charts: Count = shared("anchors.num_charts")
        chart_rank: Count = shared("anchors.chart_rank")
        chart_eps: NonNegative = shared("anchors.chart_eps")
        distillation_temperature: Positive = shared(
            "losses.distillation_temperature", when=lambda s: s.distillation
        )
        num_neighbors: Count = shared("losses.num_neighbors", when=lambda s: s.smoothness)
        smoothness_temperature: Positive = shared(
            "losses.smoothness_temperature", when=lambda s: s.smoothness
        )
        chart_temperature: Positive = shared("losses.chart_temperature", when=lambda s: s.chart)
        strict_support: bool = shared("losses.strict_support", when=lambda s: s.support)

        def __post_init__(self) -> None:
            if not self.replay and (
                term := next((t for t in _REPLAY_TERMS if getattr(self, t)), "")
            ):
                raise UsageError(
                    f"the term {term} needs exemplars, but replay is 0. Raise that, or set the "
                    "term to 0."
                )

    settings: Settings
    protocol = "shift"
    adds_to_known_classes = needs_training = True

    @property
    def needs_examples(self) -> bool:
        return bool(self.settings.replay or self.settings.continuation or self.settings.support)

    def start_task(self, task: CurrentTask) -> Teaching:
        """Fits charts to the teacher's features of the exemplars, and picks some to replay."""
        own = self.settings
        if task.replay is None or not self.needs_examples:
            return Teaching()
        features = task.replay.features().astype(np.float32)
        if not np.isfinite(features).all():
            raise DivergedError("the teacher's features of the stored examples are not finite")
        shape = dict(num_charts=own.num_charts, rank=own.chart_rank)
        charts = build_chart_memory(
            features, **shape, eps=own.chart_eps or None, seed=task.run_seed
        )
        if not own.replay:
            return Teaching(charts)
        chosen = select_anchors(features, charts, budget=own.replay)
        rows = np.resize(chosen, min(own.replay, len(features)))  # One shape serves every seed.
        return Teaching(charts, Anchors(rows, np.array(len(chosen)), features[rows]))

    def make_optimizer(self, phase: Phase, steps: int) -> optax.GradientTransformation:
        own = self.settings
        if isinstance(given := phase.optimizer, AdamW):
            peak = given.learning_rate * own.rate_factor
            rate = schedules.rising_then_falling(peak, steps) if own.falling_rate else peak
            make = schedules.muon if own.muon else optax.adamw
            phase = phase.replace(optimizer=make(rate, weight_decay=given.weight_decay))
        if not (probing := share_of(steps, own.probe_share)):
            return phase.make_optimizer()
        return optax.chain(
            phase.make_optimizer(), schedules.head_first(probing, own.probe_rate_factor)
        )

    def draw_replay(self, step: ReplayStep[Teaching]) -> Draw | None:
        """Draws a batch of anchors, and for `logit_matching` a second one after it."""
        own, anchors, keys = self.settings, step.memory.anchors, [step.task_key]
        if anchors is None:
            return None
        if is_on(own.logit_matching):
            keys.append(jax.random.fold_in(step.task_key, _SECOND_DRAW))
        batches = [_next_in_cycle(anchors, key, step.index, own.replay_batch_size) for key in keys]
        positions, mask = map(jnp.concatenate, zip(*batches, strict=True))
        if not own.anchor_jitter:
            return Draw(anchors.rows[positions], mask, old_features=anchors.features[positions])
        # Each anchor moves a little, so that the student cannot just learn the few by heart.
        keys = [jax.random.fold_in(jax.random.fold_in(k, _JITTER_DRAW), step.index) for k in keys]
        moves = jnp.concatenate([jax.random.split(key, own.replay_batch_size) for key in keys])

        def jittered(image: jax.Array, position: jax.Array) -> jax.Array:
            reach = round(own.anchor_jitter * min(image.shape[:2]))
            return random_crop(moves[position], image, reach, "reflect")

        return Draw(anchors.rows[positions], mask, transform=jittered)

    def loss(self, batch: Batch[Teaching]) -> Terms:
        own, charts = self.settings, cast(ChartMemory, batch.memory.charts)
        weights = batch.network.params, batch.old_network.params
        terms = {
            "drift": losses.parameter_drift_loss(*weights),
            "l2_sp": optax.tree.norm(optax.tree.sub(*weights), squared=True) / 2,
        }
        if batch.anchors is not None:
            terms |= anchor_terms(
                batch.anchors.take(slice(own.replay_batch_size)),
                charts,
                distillation_temperature=own.distillation_temperature,
                smoothness_temperature=own.smoothness_temperature,
                chart_temperature=own.chart_temperature,
                num_neighbors=own.num_neighbors,
            )
            last = batch.anchors.take(slice(-own.replay_batch_size, None))
            terms["logit_matching"] = last.mean(jnp.square(last.logits - last.old_logits).mean(1))
        if is_on(own.continuation):
            terms["continuation"] = losses.continuation_loss(
                batch.features, charts, where=batch.mask
            )
        if is_on(own.support):
            strict = own.strict_support
            terms["support"] = losses.support_loss(
                batch.features, charts, strict=strict, where=batch.mask
            )
        new, retained = self.new_terms(batch), scheduled(terms, own, batch)
        if twice := new.keys() & retained.keys():
            raise UsageError(f"both your method and its preset have a term {min(twice)!r}")
        return new | retained

    def new_terms(self, batch: Batch) -> Terms:
        """Returns the terms with no weight and no schedule."""
        return {"new": batch.cross_entropy()}

    def final_network(self, task: CurrentTask) -> Network:
        if not (share := self.settings.teacher_share) or task.old_network is None:
            return task.network
        both = task.old_network.params, task.network.params
        return task.network.replace(params=jax.tree.map(lambda a, b: b + share * (a - b), *both))

    def end_task(self, task: CurrentTask) -> dict[str, np.ndarray]:
        return {}


class OldGeometry(SpmaOg):
    """The paper's ablation of `SpmaOg` that keeps distances alone: no smoothness and no charts.

    Paper:
      Kobs, 2026.

    Stores:
      Exemplars.

    Example:
      model = spma_jax.fit(OldGeometry(), x, y).update(x_shifted, y_shifted)
    """

    class Settings(SpmaOg.Settings):
        smoothness = chart = 0.0


class Spma(SpmaOg):
    """The paper's full form, which also draws the new data towards the old features' charts.

    Paper:
      Kobs, 2026.

    Stores:
      Exemplars.

    Example:
      model = spma_jax.fit(Spma(), x, y).update(x_shifted, y_shifted)
    """

    class Settings(SpmaOg.Settings):
        distillation = 1.0
        geometry = 0.05
        drift = 0.002
        continuation = 0.75
        support = 0.0025
        final_alpha = 0.2
        final_beta = 0.4


class SpmaPlus(SpmaOg):
    """Our recipe for `SpmaOg`: a stronger optimizer, steady loss weights and jittered exemplars.

    Paper:
      Ours.

    Stores:
      Exemplars.

    Example:
      model = spma_jax.fit(SpmaPlus(), x, y).update(x_shifted, y_shifted)
    """

    class Settings(SpmaOg.Settings):
        anchor = 0.25
        final_alpha = final_beta = 1.0
        rate_factor = 4.0
        falling_rate = muon = True
        anchor_jitter = 0.125


def _next_in_cycle(
    anchors: Anchors, key: jax.Array, step: jax.Array, size: int
) -> tuple[jax.Array, jax.Array]:
    """Returns the positions and mask of a step's anchors. Each pass has a new order."""
    cycle, position = jnp.divmod(step, -(-anchors.count // size))
    shuffled = jax.random.permutation(jax.random.fold_in(key, cycle), len(anchors.rows))
    order = shuffled[jnp.argsort(shuffled >= anchors.count, stable=True)]
    slots = position * size + jnp.arange(size)
    return order[slots % len(order)], slots < anchors.count
