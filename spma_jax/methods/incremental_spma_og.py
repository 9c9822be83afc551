"""SPMA-OG's objective for new classes. This use is ours: the paper makes no claim for it."""

import functools
from typing import NamedTuple

import jax
import numpy as np

from spma_jax import losses
from spma_jax.charts import ChartMemory, build_chart_memory, fit_charts
from spma_jax.method import (
    Batch,
    CurrentTask,
    Role,
    Setup,
    Terms,
    setting,
)
from spma_jax.methods._shared.own_optimizer import Rehearsal
from spma_jax.methods._shared.retention import RetentionSettings, anchor_terms, scheduled
from spma_jax.settings.fields import Count, NonNegative
from spma_jax.system.trees import zeros_like


class Charts(NamedTuple):
    charts: ChartMemory


class IncrementalSpmaOg(Rehearsal[Charts]):
    """`SpmaOg` for new classes: the last task's network is the teacher, and charts are refitted.

    Paper:
      Ours: the SPMA paper makes no claim for new classes.

    Stores:
      Exemplars, and charts.

    Example:
      model = spma_jax.fit(IncrementalSpmaOg(replay_size=200), x, y).update(x_new, y_new)
    """

    class Settings(Rehearsal.Settings, RetentionSettings):
        learning_rate = 0.03  # Two cross-entropies at full weight make replay's rate unstable.
        # The charts that are fitted to the exemplars after each task.
        num_charts: Count = setting(8, Role.FIXED)
        chart_rank: Count = setting(8, Role.FIXED)  # The principal directions of each chart.
        chart_eps: NonNegative = 0.0  # A chart's least noise; 0 chooses it by the features' scale.

    settings: Settings
    counters_drift = True

    def init_memory(self, setup: Setup) -> Charts:
        count, rank = self.settings.num_charts, self.settings.chart_rank
        fit = functools.partial(fit_charts, num_charts=count, rank=rank)
        shapes = jax.eval_shape(fit, np.zeros((2, setup.feature_dim), "f"), np.zeros(2, "i"))
        return Charts(zeros_like(shapes))

    def end_task(self, task: CurrentTask[Charts]) -> Charts:
        assert task.replay is not None
        count, rank = self.settings.num_charts, self.settings.chart_rank
        features, seed = task.replay.features().astype(np.float32), task.rng.randint(2**31)
        eps = self.settings.chart_eps or None
        return Charts(build_chart_memory(features, num_charts=count, rank=rank, eps=eps, seed=seed))

    def loss(self, batch: Batch[Charts]) -> Terms:
        assert batch.replay is not None
        weights = batch.network.params["network"], batch.old_network.params["network"]
        terms = anchor_terms(batch.replay, batch.memory.charts)
        terms["drift"] = losses.parameter_drift_loss(*weights)
        new = batch.cross_entropy(batch.seen_classes)
        return {"cross_entropy": new, **scheduled(terms, self.settings, batch)}
