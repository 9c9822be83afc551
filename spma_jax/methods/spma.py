"""SPMA's objective. Plain fine-tuning, replay, DER++ and SPMA-OG are presets of its weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from spma_jax import losses
from spma_jax._maths.rows import masked_mean
from spma_jax.charts import ChartMemory
from spma_jax.config.shift import LossSettings, Preset
from spma_jax.data.image_ops import random_crop
from spma_jax.errors import UsageError
from spma_jax.methods.anchors import Anchors, Replay
from spma_jax.methods.classifying import ClassifierProcedure, cross_entropy
from spma_jax.methods.student_optimizer import student_optimizer
from spma_jax.models.classifier import Outputs
from spma_jax.training.procedure import Learner, Report, Step, Task

REPLAY_TERMS = ("anchor", "distillation", "logit_matching", "geometry", "smoothness", "chart")
_SECOND_DRAW = 2**31 - 2  # past any count of passes over the anchors
_JITTER_DRAW = _SECOND_DRAW - 1

# Loss terms by name, each computed only if its weight is not zero.
LazyTerms = dict[str, Callable[[], jax.Array]]


class Inheritance(NamedTuple):
    """What a student starts from."""

    teacher: Learner
    anchors: Anchors


class Replayed(NamedTuple):
    """One step's anchors."""

    student: Outputs
    teacher: Outputs
    labels: jax.Array
    mask: jax.Array


class Memory(NamedTuple):
    charts: ChartMemory
    replay: Replay | None
    teacher_params: Any  # None unless the drift term or jittered anchors need them


@dataclass(frozen=True)
class Spma(ClassifierProcedure):
    """Fine-tunes a copy of the teacher, with BatchNorm's running statistics frozen."""

    preset: Preset
    loss_settings: LossSettings
    anchor_batch_size: int
    epochs: int
    steps: int

    def optimizer(self) -> optax.GradientTransformation:
        return student_optimizer(self.preset, self.learning_rate, self.weight_decay, self.steps)

    def start_task(self, previous: Inheritance, task: Task) -> Learner:
        teacher, anchors = previous
        replay = Replay.select(anchors, self.preset.replay) if self.preset.replay else None
        teacher_params = teacher.params if self.preset.drift or self.preset.anchor_jitter else None
        return teacher.replace(memory=Memory(anchors.charts, replay, teacher_params))

    def loss(self, learner: Learner, step: Step) -> tuple[jax.Array, Report]:
        memory: Memory = learner.memory
        lazy_terms: LazyTerms = {}
        if memory.replay is None:
            new, replayed = self.predict(learner, step.inputs), None
        else:
            new, replayed = self._with_replay(learner, step, step.inputs, step.task_key)
            lazy_terms = self._replay_terms(learner, step, replayed)
        new = step.gather(new)
        lazy_terms |= {
            "drift": lambda: losses.parameter_drift_loss(learner.params, memory.teacher_params),
            "continuation": lambda: losses.continuation_loss(
                new.features, memory.charts, where=step.mask
            ),
            "support": lambda: losses.support_loss(
                new.features,
                memory.charts,
                strict=self.loss_settings.strict_support,
                where=step.mask,
            ),
        }
        elapsed = step.epoch / max(self.epochs - 1, 1)
        alpha = 1 + (self.preset.final_alpha - 1) * elapsed
        beta = 1 + (self.preset.final_beta - 1) * elapsed

        terms = self.new_terms(learner, step, new, replayed)
        total = jnp.asarray(sum(terms.values()))
        terms |= {"alpha": alpha, "beta": beta}
        for name, compute in lazy_terms.items():
            if weight := getattr(self.preset, name):
                if name in terms:
                    raise UsageError(f"both your method and its preset have a term {name!r}")
                terms[name] = compute()
                total += (beta if name == "anchor" else alpha) * weight * terms[name]
        return total, Report(terms, learner.batch_stats)

    def new_terms(
        self, learner: Learner, step: Step, new: Outputs, replayed: Replayed | None
    ) -> dict[str, jax.Array]:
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
        return {
            "anchor": lambda: cross_entropy(logits, labels, mask),
            "logit_matching": lambda: self._logit_matching(learner, step),
            "distillation": lambda: losses.distillation_loss(
                logits, teacher_logits, temperature=settings.distillation_temperature, where=mask
            ),
            "geometry": lambda: losses.geometry_loss(z, teacher_z, where=mask),
            "smoothness": lambda: losses.smoothness_loss(
                z,
                teacher_z,
                num_neighbors=settings.num_neighbors,
                temperature=settings.smoothness_temperature,
                where=mask,
            ),
            "chart": lambda: losses.chart_loss(
                z, teacher_z, charts, temperature=settings.chart_temperature, where=mask
            ),
        }
