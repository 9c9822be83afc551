"""The SPMA paper's CIFAR-10 experiment. It wants a GPU or TPU.

    spma-jax train --config=cifar10_shift --workdir=runs/c10

`:small` is for a CPU: 500 training and 200 test images a class, at width 16. `:medium` has all the
images, the strided stem and 2 epochs of fine-tuning. `:baselines` runs every method. Variants
combine, as in `:small,baselines`.
"""

from ml_collections import ConfigDict

from spma_jax.experiment.config.variants import parsed, with_baselines, with_papers_settings


def get_config(variant: str = "") -> ConfigDict:
    variants = parsed(variant, "small", "medium", "baselines")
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

    if "small" in variants:
        config.methods = ("plain_ft", "er", "spma_og")
        config.seeds = (7, 8, 9)
        config.batch_size = 64
        config.data.train_per_class = 500
        config.data.test_per_class = 200
        config.model.width = 16
        config.anchors.batch_size = 32
    if "medium" in variants:
        config.methods = ("er_kd", "spma_og", "spma_plus")
        config.seeds = (21, 22, 23)
        config.epochs = 2
        config.model.update(stem="imagenet", width=16)
    with_papers_settings(config)
    return with_baselines(config) if "baselines" in variants else config
