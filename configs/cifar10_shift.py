"""The SPMA paper's CIFAR-10 experiment. It wants a GPU or TPU.

    python launch.py --config=configs/cifar10_shift.py --workdir=runs/c10

`configs/cifar10_shift.py:small` is sized for a CPU. docs/config.md lists every field, with the
loss weights of each method, and docs/results.md has the run times.
"""

from ml_collections import ConfigDict


def get_config(variant: str = "") -> ConfigDict:
    if variant not in ("", "small"):
        raise ValueError(f"unknown variant {variant!r}; the only one is 'small'")
    config = ConfigDict()
    config.protocol = "shift"
    config.methods = ("plain_ft", "anchor_ce", "er", "spma_og")
    config.seeds = (7,)
    config.teacher_epochs = 10
    config.epochs = 5
    config.batch_size = 256
    config.data = dict(source="tfds:cifar10")
    config.model = dict(backbone="resnet18", stem="cifar", width=64, feature_dim=128)
    config.anchors = dict(per_class=64, batch_size=96)

    if variant == "small":
        config.methods = ("plain_ft", "er", "spma_og")
        config.seeds = (7, 8, 9)
        config.batch_size = 64
        config.data.train_per_class = 500
        config.data.test_per_class = 200
        config.model.width = 16
        config.anchors.batch_size = 32
    return config
