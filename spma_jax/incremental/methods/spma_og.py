"""SPMA-OG's objective for new classes. This use is ours: the paper makes no claim for it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from spma_jax import losses
from spma_jax.charts import ChartMemory, build_chart_memory, fit_charts
from spma_jax.incremental.methods.rehearsal import RehearsalSettings
from spma_jax.method import Arrays, Batch, CurrentTask, Method, Setup
from spma_jax.settings.fields import Count, NonNegative, Weight
from spma_jax.training.procedure import zeros_like

_NO_CHANCE = -1e4  # as a logit. Minus infinity would make the divergence NaN.


class SpmaOg(Method):
    """The stored examples are the anchors, and the last task's network is the teacher."""

    class Settings(RehearsalSettings):
        learning_rate = 0.03  # Two cross-entropies at full weight make replay's rate unstable.
        anchor: Weight = 1.0  # The weight of the stored examples' cross-entropy.
        distillation: Weight = 0.9  # The weight of `distillation_loss` on their old classes.
        geometry: Weight = 0.1  # The weight of `geometry_loss` on them.
        smoothness: Weight = 0.05  # The weight of `smoothness_loss` on them.
        chart: Weight = 0.0875  # The weight of `chart_loss` on them.
        drift: Weight = 0.0015  # The weight of the backbone's `parameter_drift_loss`.
        final_alpha: Weight = 0.1  # The last epoch's factor on all those weights but `anchor`.
        final_beta: Weight = 0.25  # The last epoch's factor on `anchor`.
        num_charts: Count = 8  # Fitted anew to the stored examples after each task.
        chart_rank: Count = 8  # The principal directions of each.
        chart_eps: NonNegative = 0.0  # Its least noise; 0 chooses it by the features' scale.

        counters_drift = True
        fixed_fields = ("num_charts", "chart_rank")

    def init_memory(self, setup: Setup) -> Arrays:
        count, rank = self.settings.num_charts, self.settings.chart_rank
        fit = functools.partial(fit_charts, num_charts=count, rank=rank)
        shapes = jax.eval_shape(fit, np.zeros((2, setup.feature_dim), "f"), np.zeros(2, "i"))
        return {"charts": zeros_like(shapes._asdict())}

    def end_task(self, task: CurrentTask) -> Arrays:
        assert task.replay is not None
        count, rank = self.settings.num_charts, self.settings.chart_rank
        features, seed = task.replay.features().astype(np.float32), task.rng.randint(2**31)
        eps = self.settings.chart_eps or None
        charts = build_chart_memory(features, num_charts=count, rank=rank, eps=eps, seed=seed)
        return {"charts": charts._asdict()}

    def loss(self, batch: Batch) -> dict[str, jax.Array]:
        settings, anchors = self.settings, batch.replay
        assert anchors is not None
        features, mask = (anchors.features, anchors.old_features), anchors.mask
        logits = jnp.where(batch.old_classes, anchors.logits, _NO_CHANCE)
        old_logits = jnp.where(batch.old_classes, anchors.old_logits, _NO_CHANCE)
        weights = batch.network.params["network"], batch.old_network.params["network"]
        retention = {
            "distillation": losses.distillation_loss(logits, old_logits, where=mask),
            "geometry": losses.geometry_loss(*features, where=mask),
            "smoothness": losses.smoothness_loss(*features, where=mask),
            "chart": losses.chart_loss(
                *features, ChartMemory(**batch.memory["charts"]), where=mask
            ),
            "drift": losses.parameter_drift_loss(*weights),
        }
        elapsed = batch.epoch / max(batch._epochs - 1, 1)
        alpha = 1 + (settings.final_alpha - 1) * elapsed
        beta = 1 + (settings.final_beta - 1) * elapsed
        return {
            "cross_entropy": batch.cross_entropy(batch.old_classes | batch.new_classes),
            "anchor": beta * settings.anchor * anchors.cross_entropy(),
        } | {name: alpha * getattr(settings, name) * term for name, term in retention.items()}
