"""Small runs on images, with augmentation, BatchNorm, and pairwise and covariance terms."""

import chex

from spma_jax import cli
from tests import tiny

_IMAGES = {"model.backbone": "resnet18", "model.width": 6, "data.flip": True}
_FIELDS = {
    # 5 steps an epoch, the last one short: 20 for the teacher, and 20 for the student.
    "ribbon_shift": {"batch_size": 8, "teacher_epochs": 4, "epochs": 4, "anchors.batch_size": 4},
    # 20 steps for the first task, and 4 for the second.
    "digits_incremental": {
        "methods": "gatf_released",
        "num_tasks": 2,
        "data.num_classes": 3,
        "rotation": True,
        "model.feature_dim": 3,
        "first_learning_rate": 0.01,
    },
}
SHIFT, INCREMENTAL = _FIELDS
LAST_PHASE = {SHIFT: "seed7/spma", INCREMENTAL: "seed1/gatf_released/kept"}
STREAMED = {"data.stream_above_gb": 0}


def flags(name, source, workdir, changes=None):
    fields = _IMAGES | _FIELDS[name] | {"data.source": source} | (changes or {})
    return ["train", *tiny.flags(workdir, fields, name)]


def train(*arguments):
    return cli.main(flags(*arguments))


def _determined(arrays):
    """Scales the charts' directions by their variances, since one with none is arbitrary."""
    if (bases := arrays.get(name := "memory.charts.bases")) is None:
        return arrays
    return arrays | {name: bases * arrays["memory.charts.variances"][:, None]}


def assert_same_outcome(name, *workdirs, tolerance=0):
    states = (_determined(tiny.saved(workdir, LAST_PHASE[name]).arrays) for workdir in workdirs)
    chex.assert_trees_all_close(*states, atol=tolerance, rtol=tolerance)
    chex.assert_trees_all_close(*map(tiny.metrics, workdirs), atol=tolerance, rtol=tolerance)
