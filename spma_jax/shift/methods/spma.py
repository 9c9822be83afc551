"""SPMA, Support-Preserving Manifold Assimilation: equations 1 and 2 of its paper.

A student starts as a copy of the teacher, and learns the new data. Each step also replays a few
stored old examples, the *anchors*, on which the student must keep the teacher's predictions and
the geometry of its features. Plain fine-tuning, replay and DER++ are other weights of this loss.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from spma_jax import losses
from spma_jax._maths.rows import cross_entropy, masked_mean
from spma_jax.charts import ChartMemory
from spma_jax.data.augment.image_ops import random_crop
from spma_jax.networks.architectures import Outputs
from spma_jax.settings.fields import CountOrZero, Fraction, Rate, Weight, share_of
from spma_jax.settings.run import MethodSettings, preset_field
from spma_jax.settings.shift import LossSettings
from spma_jax.shift.anchors import Anchors, Replay
from spma_jax.shift.teacher import ClassifierTraining
from spma_jax.system.errors import UsageError
from spma_jax.training.procedure import Learner, Report, Step, Task
from spma_jax.training.programs import is_on
from spma_jax.training.step import Terms

_REPLAY_TERMS = ("anchor", "distillation", "logit_matching", "geometry", "smoothness", "chart")
_WARMUP = 0.05  # the share of the steps in which a falling rate first rises
_ADAM_RMS = 0.2  # Muon's updates get the usual size of Adam's, so that one rate serves both.
_SECOND_DRAW = 2**31 - 2  # past any count of passes over the anchors
_JITTER_DRAW = _SECOND_DRAW - 1

# Loss terms by name, each computed only if its weight is not zero.
LazyTerms = dict[str, Callable[[], jax.Array]]


class SpmaSettings(MethodSettings):
    """A term of weight 0 is neither computed nor logged."""

    replay: CountOrZero = 0  # How many of the anchors are replayed.
    anchor: Weight = 0.0  # The weight of their cross-entropy.
    distillation: Weight = 0.0  # The weight of `distillation_loss` on them.
    logit_matching: Weight = 0.0  # The weight of DER++'s squared error of their logits.
    geometry: Weight = 0.0  # The weight of `geometry_loss` on them.
    smoothness: Weight = 0.0  # The weight of `smoothness_loss` on them.
    chart: Weight = 0.0  # The weight of `chart_loss` on them.
    drift: Weight = 0.0  # The weight of `parameter_drift_loss`.
    l2_sp: Weight = 0.0  # The weight of half the squared distance from the teacher's weights.
    continuation: Weight = 0.0  # The weight of `continuation_loss` on the new data.
    support: Weight = 0.0  # The weight of `support_loss` on the new data.
    final_alpha: Weight = 1.0  # The last epoch's factor on all those weights but `anchor`.
    final_beta: Weight = 1.0  # The last epoch's factor on `anchor`.
    rate_factor: Rate = 1.0  # Multiplies `learning_rate`.
    falling_rate: bool = False  # Lets the rate rise briefly, and then fall linearly to zero.
    muon: bool = False  # Trains the convolution kernels by Muon.
    anchor_jitter: Fraction = 0.0  # How far an anchor image may move, as a share of its side.
    probe_share: Fraction = 0.0  # The share of the steps in which the head first trains alone.
    probe_rate_factor: Rate = 10.0  # Multiplies its rate in those.
    teacher_share: Fraction = 0.0  # Blends so much of the teacher's weights into the trained ones.

    def _needs_examples(self, settings: Any) -> bool:
        return bool(self.replay or self.continuation or self.support)

    def _unread(self, settings: Any) -> tuple[str, ...]:
        readers = {
            "anchors.batch_size": self.replay,
            "losses.distillation_temperature": self.distillation,
            "losses.num_neighbors": self.smoothness,
            "losses.smoothness_temperature": self.smoothness,
            "losses.chart_temperature": self.chart,
            "losses.strict_support": self.support,
        }
        return *super()._unread(settings), *(path for path, on in readers.items() if not on)

    def check(self, name: str) -> None:
        weighted = [term for term in _REPLAY_TERMS if getattr(self, term)]
        if weighted and not self.replay:
            at = f"presets.{preset_field(name)}"
            raise UsageError(f"{at}.{weighted[0]} needs anchors, but {at}.replay is 0")


SPMA_OG = SpmaSettings(
    replay=512,
    anchor=1.0,
    distillation=0.9,
    geometry=0.1,
    smoothness=0.05,
    chart=0.0875,
    drift=0.0015,
    final_alpha=0.1,
    final_beta=0.25,
)
SPMA = replace(
    SPMA_OG,
    distillation=1.0,
    geometry=0.05,
    drift=0.002,
    continuation=0.75,
    support=0.0025,
    final_alpha=0.2,
    final_beta=0.4,
)
SPMA_PLUS = replace(
    SPMA_OG,
    anchor=0.25,
    final_alpha=1.0,
    final_beta=1.0,
    rate_factor=4.0,
    falling_rate=True,
    muon=True,
    anchor_jitter=0.125,
)


class StudentStart(NamedTuple):
    teacher: Learner
    anchors: Anchors


class Replayed(NamedTuple):
    """One step's anchors."""

    student: Outputs
    teacher: Outputs
    labels: jax.Array
    mask: jax.Array


class SpmaMemory(NamedTuple):
    charts: ChartMemory
    replay: Replay | None
    teacher_params: Any  # None unless a term on the weights or jittered anchors need them


@dataclass(frozen=True)
class Spma(ClassifierTraining):
    """Fine-tunes a copy of the teacher, with BatchNorm's running statistics frozen."""

    preset: SpmaSettings
    loss_settings: LossSettings
    anchor_batch_size: int
    epochs: int
    steps: int

    def optimizer(self) -> optax.GradientTransformation:
        if not (steps := share_of(self.steps, self.preset.probe_share)):
            return self._adaptive()
        return optax.chain(self._adaptive(), _head_first(steps, self.preset.probe_rate_factor))

    def _adaptive(self) -> optax.GradientTransformation:
        """AdamW, or with `preset.muon` Muon for the convolution kernels and NAdamW for the rest."""
        peak, decay = self.learning_rate * self.preset.rate_factor, self.weight_decay
        rate = _rising_then_falling(peak, self.steps) if self.preset.falling_rate else peak
        if not self.preset.muon:
            return optax.adamw(rate, weight_decay=decay)
        options: Any = dict(muon_weight_dimension_numbers=_as_matrices, consistent_rms=_ADAM_RMS)
        return optax.contrib.muon(rate, weight_decay=decay, adam_weight_decay=decay, **options)

    def start_task(self, previous: StudentStart, task: Task) -> Learner[SpmaMemory]:
        teacher, anchors = previous
        replay = Replay.select(anchors, self.preset.replay) if self.preset.replay else None
        is_needed = self.preset.drift or self.preset.l2_sp or self.preset.anchor_jitter
        teacher_params = teacher.params if is_needed else None
        return teacher.replace(memory=SpmaMemory(anchors.charts, replay, teacher_params))

    def loss(self, learner: Learner[SpmaMemory], step: Step) -> tuple[jax.Array, Report]:
        memory = learner.memory
        lazy_terms: LazyTerms = {}
        if memory.replay is None:
            new, replayed = self.predict(learner, step.inputs), None
        else:
            new, replayed = self._with_replay(learner, step, step.inputs, step.task_key)
            lazy_terms = self._replay_terms(learner, step, replayed)
        new, strict = step.gather(new), self.loss_settings.strict_support
        z, charts = new.features, memory.charts
        lazy_terms |= {
            "drift": lambda: losses.parameter_drift_loss(
                learner.params, memory.teacher_params, ignore_added=True
            ),
            "l2_sp": lambda: _half_squared_distance(learner.params, memory.teacher_params),
            "continuation": lambda: losses.continuation_loss(z, charts, where=step.mask),
            "support": lambda: losses.support_loss(z, charts, strict=strict, where=step.mask),
        }
        elapsed = step.epoch / max(self.epochs - 1, 1)
        alpha = 1 + (self.preset.final_alpha - 1) * elapsed
        beta = 1 + (self.preset.final_beta - 1) * elapsed

        terms = self.new_terms(learner, step, new, replayed)
        total = jnp.asarray(sum(terms.values()))
        terms |= {"alpha": alpha, "beta": beta}
        for name, compute in lazy_terms.items():
            if is_on(weight := getattr(self.preset, name)):
                if name in terms:
                    raise UsageError(f"both your method and its preset have a term {name!r}")
                terms[name] = compute()
                total += (beta if name == "anchor" else alpha) * weight * terms[name]
        return total, Report(terms, learner.batch_stats)

    def new_terms(self, learner: Learner, step: Step, new: Outputs, replayed: Any) -> Terms:
        """The terms with no weight and no schedule."""
        return {"new": cross_entropy(new.logits, step.labels, step.mask)}

    def _with_replay(
        self, learner: Learner, step: Step, inputs: jax.Array, key: jax.Array
    ) -> tuple[Outputs, Replayed]:
        """The outputs for `inputs`, and for this step's anchors in the order that `key` draws."""
        replay: Replay = learner.memory.replay
        rows, mask = replay.batch(key, step.index, self.anchor_batch_size)
        anchors = replay.data.load(step.share(rows))
        teacher = jax.tree.map(lambda array: array[rows], replay.teacher)
        if self.preset.anchor_jitter and replay.data.view:
            anchors = self._jittered(anchors, step, key)
            original = learner.replace(params=learner.memory.teacher_params)
            teacher = step.gather(self.predict(original, anchors))
        # With frozen statistics the rows are independent, so one pass serves both batches.
        both = self.predict(learner, jnp.concatenate([inputs, anchors]))
        new = jax.tree.map(lambda array: array[: len(inputs)], both)
        student = step.gather(jax.tree.map(lambda array: array[len(inputs) :], both))
        return new, Replayed(student, teacher, replay.data.labels[rows], mask)

    def _jittered(self, images: jax.Array, step: Step, key: jax.Array) -> jax.Array:
        """Moves each anchor a little, so that the student cannot just learn the few by heart."""
        key = jax.random.fold_in(jax.random.fold_in(key, _JITTER_DRAW), step.index)
        keys = step.share(jax.random.split(key, self.anchor_batch_size))
        reach = round(self.preset.anchor_jitter * min(images.shape[1:3]))
        return jax.vmap(lambda k, image: random_crop(k, image, reach, "reflect"))(keys, images)

    def _logit_matching(self, learner: Learner, step: Step) -> jax.Array:
        """DER++'s squared error against the stored logits, on a second draw of anchors."""
        key = jax.random.fold_in(step.task_key, _SECOND_DRAW)
        _, (student, teacher, _, mask) = self._with_replay(learner, step, step.inputs[:0], key)
        return masked_mean(jnp.square(student.logits - teacher.logits).mean(1), mask)

    def _replay_terms(self, learner: Learner, step: Step, replayed: Replayed) -> LazyTerms:
        (z, logits), (teacher_z, teacher_logits), labels, mask = replayed
        settings, charts = self.loss_settings, learner.memory.charts
        neighbors, temperature = settings.num_neighbors, settings.smoothness_temperature
        return {
            "anchor": lambda: cross_entropy(logits, labels, mask),
            "logit_matching": lambda: self._logit_matching(learner, step),
            "distillation": lambda: losses.distillation_loss(
                logits, teacher_logits, temperature=settings.distillation_temperature, where=mask
            ),
            "geometry": lambda: losses.geometry_loss(z, teacher_z, where=mask),
            "smoothness": lambda: losses.smoothness_loss(
                z, teacher_z, num_neighbors=neighbors, temperature=temperature, where=mask
            ),
            "chart": lambda: losses.chart_loss(
                z, teacher_z, charts, temperature=settings.chart_temperature, where=mask
            ),
        }


def _rising_then_falling(peak: float, steps: int) -> optax.Schedule:
    """Linear on both sides of the peak, and above zero in every step."""
    rise = _WARMUP * steps
    return lambda step: peak * jnp.minimum((step + 1) / (rise + 1), (steps - step) / (steps - rise))


def _half_squared_distance(params: Any, teacher_params: Any) -> jax.Array:
    shared = {name: params[name] for name in teacher_params}  # without a method's own
    return optax.tree.norm(optax.tree.sub(shared, teacher_params), squared=True) / 2


def _head_first(steps: int, head_factor: float) -> optax.GradientTransformation:
    """Holds all but the head still at first. It follows Adam, whose moments so stay warm."""

    def scaled_by(factor: float) -> optax.GradientTransformation:
        return optax.scale_by_schedule(lambda step: jnp.where(step < steps, factor, 1.0))

    def labels(params: Any) -> Any:
        return {name: "head" if name == "head" else "rest" for name in params}

    return optax.partition({"head": scaled_by(head_factor), "rest": scaled_by(0.0)}, labels)


def _as_matrices(params: Any) -> Any:
    axes = optax.contrib.MuonDimensionNumbers(reduction_axis=(0, 1, 2), output_axis=3)
    return jax.tree.map(lambda array: axes if array.ndim == 4 else None, params)
