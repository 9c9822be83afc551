"""SPMA's objective. Plain fine-tuning, replay and SPMA-OG are presets of its weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from spma_jax import losses
from spma_jax.charts import ChartMemory
from spma_jax.config.shift import LossSettings, Preset
from spma_jax.methods.anchors import Anchors, Replay
from spma_jax.methods.classifying import ClassifierMethod, cross_entropy
from spma_jax.models.classifier import Outputs
from spma_jax.training.method import Learner, Report, Step, Task

REPLAY_TERMS = ("anchor", "distillation", "geometry", "smoothness", "chart")

# Loss terms by name, each computed only if its weight is not zero.
LazyTerms = dict[str, Callable[[], jax.Array]]


class Inheritance(NamedTuple):
    """What a student starts from."""

    teacher: Learner
    anchors: Anchors


class Memory(NamedTuple):
    charts: ChartMemory
    replay: Replay | None
    teacher_params: Any  # None unless the drift term needs them


@dataclass(frozen=True)
class Spma(ClassifierMethod):
    """Fine-tunes a copy of the teacher, with BatchNorm's running statistics frozen."""

    preset: Preset
    loss_settings: LossSettings
    anchor_batch_size: int
    epochs: int

    def start_task(self, previous: Inheritance, task: Task) -> Learner:
        teacher, anchors = previous
        replay = Replay.select(anchors, self.preset.replay) if self.preset.replay else None
        teacher_params = teacher.params if self.preset.drift else None
        return teacher.replace(memory=Memory(anchors.charts, replay, teacher_params))

    def loss(self, learner: Learner, step: Step) -> tuple[jax.Array, Report]:
        memory: Memory = learner.memory
        lazy_terms: LazyTerms = {}
        if memory.replay is None:
            new = step.gather(self.predict(learner, step.inputs))
        else:
            new, lazy_terms = self._with_replay(learner, step, memory.replay)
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

        total = cross_entropy(new.logits, step.labels, step.mask)
        terms = {"new": total, "alpha": alpha, "beta": beta}
        for name, compute in lazy_terms.items():
            if weight := getattr(self.preset, name):
                terms[name] = compute()
                total += (beta if name == "anchor" else alpha) * weight * terms[name]
        return total, Report(terms, learner.batch_stats)

    def _with_replay(
        self, learner: Learner, step: Step, replay: Replay
    ) -> tuple[Outputs, LazyTerms]:
        """The outputs for the new batch, and the terms on this step's anchors."""
        rows, mask = replay.batch(step.task_key, step.index, self.anchor_batch_size)
        # With frozen statistics the rows are independent, so one pass serves both batches.
        inputs = jnp.concatenate([step.inputs, replay.data.load(step.share(rows))])
        both, split = self.predict(learner, inputs), len(step.inputs)
        new = step.gather(jax.tree.map(lambda array: array[:split], both))
        z, logits = step.gather(jax.tree.map(lambda array: array[split:], both))
        teacher_z, teacher_logits = jax.tree.map(lambda array: array[rows], replay.teacher)
        settings, charts = self.loss_settings, learner.memory.charts
        return new, {
            "anchor": lambda: cross_entropy(logits, replay.data.labels[rows], mask),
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
