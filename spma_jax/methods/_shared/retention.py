"""SPMA-OG's objective on the stored examples, for both protocols."""

from typing import Any

import jax
import jax.numpy as jnp

from spma_jax import losses
from spma_jax.charts import ChartMemory
from spma_jax.method import Batch, MethodSettings, Terms, Weighted, is_on
from spma_jax.settings.fields import Weight

_NO_CHANCE = -1e4  # as a logit. Minus infinity would make the divergence NaN.


class RetentionSettings(MethodSettings):
    """The weights of SPMA-OG. A term of weight 0 is neither computed nor logged."""

    anchor: Weight = 1.0  # The weight of the exemplars' cross-entropy.
    distillation: Weight = 0.9  # The weight of `distillation_loss` on the exemplars.
    geometry: Weight = 0.1  # The weight of `geometry_loss`.
    smoothness: Weight = 0.05  # The weight of `smoothness_loss`.
    chart: Weight = 0.0875  # The weight of `chart_loss`.
    drift: Weight = 0.0015  # The weight of `parameter_drift_loss`.
    final_alpha: Weight = 0.1  # The last epoch's factor on all weights but `anchor`.
    final_beta: Weight = 0.25  # The last epoch's factor on `anchor`.


def anchor_terms(anchors: Batch, charts: ChartMemory, **options: Any) -> dict[str, jax.Array]:
    """Returns the unweighted terms on stored examples. `options` are `retention_loss`'s."""
    logits = jnp.where(anchors.old_classes, anchors.logits, _NO_CHANCE)
    old_logits = jnp.where(anchors.old_classes, anchors.old_logits, _NO_CHANCE)
    features = anchors.features, anchors.old_features
    _, terms = losses.retention_loss(
        *features, logits, old_logits, charts, where=anchors.mask, return_terms=True, **options
    )
    return {"anchor": anchors.cross_entropy()} | terms


def scheduled(terms: dict[str, jax.Array], settings: RetentionSettings, batch: Batch) -> Terms:
    """Gives each term its weight in this epoch, and logs the two schedules beside them."""
    elapsed = batch.epoch / max(batch.phase.epochs - 1, 1)
    alpha = 1 + (settings.final_alpha - 1) * elapsed
    beta = 1 + (settings.final_beta - 1) * elapsed
    weighted: Terms = {"alpha": Weighted(0, alpha), "beta": Weighted(0, beta)}
    for name, term in terms.items():
        if is_on(weight := getattr(settings, name)):
            weighted[name] = Weighted((beta if name == "anchor" else alpha) * weight, term)
    return weighted
