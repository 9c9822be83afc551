"""Scores a student of the shift protocol against its teacher."""

from collections.abc import Callable

import jax
import numpy as np

from spma_jax import metrics
from spma_jax.data.arrays import first_per_class
from spma_jax.data.dataset import Dataset
from spma_jax.methods.anchors import Anchors
from spma_jax.models.classifier import Outputs
from spma_jax.protocols.shift_data import ShiftData
from spma_jax.training.inference import accuracy

_COMPARED_PER_CLASS = 200
_SUPPORT_PER_CLASS = 80

_cka = jax.jit(metrics.linear_cka)
_correlation = jax.jit(metrics.pairwise_distance_correlation)
_support_inclusion = jax.jit(metrics.support_inclusion)


def score_student(
    student: Callable[[Dataset], Outputs],
    teacher_on_old_test: Outputs,
    anchors: Anchors,
    data: ShiftData,
) -> dict[str, float]:
    old, new = student(data.old_test), student(data.new_test)
    old_labels, new_labels = np.asarray(data.old_test.labels), np.asarray(data.new_test.labels)
    old_before = accuracy(teacher_on_old_test.logits, old_labels)
    old_after, new_after = accuracy(old.logits, old_labels), accuracy(new.logits, new_labels)
    compared = first_per_class(old_labels, _COMPARED_PER_CLASS)
    on_test = teacher_on_old_test.features[compared], old.features[compared]
    on_anchors = anchors.teacher.features, student(anchors.data).features
    new_features = new.features[first_per_class(new_labels, _SUPPORT_PER_CLASS)]
    return {
        "old_before": old_before,
        "old_after": old_after,
        "new_after": new_after,
        "harmonic_mean": 2 * old_after * new_after / ((old_after + new_after) or 1),
        "forgetting": old_before - old_after,
        "cka": float(_cka(*on_test)),
        "distance_correlation": float(_correlation(*on_test)),
        "support_inclusion": float(_support_inclusion(new_features, anchors.charts)),
        "anchor_cka": float(_cka(*on_anchors)),
        "anchor_distance_correlation": float(_correlation(*on_anchors)),
    }
