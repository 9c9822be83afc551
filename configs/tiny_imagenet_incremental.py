"""GATF's Tiny-ImageNet experiment: 10 tasks of 20 classes. It wants a GPU or TPU.

    spma-jax train --config=tiny_imagenet_incremental --workdir=runs/tiny \\
      --config.data.source=tiny-imagenet-200

The folder is the original download, unpacked. The variant `:twenty` is the longer sequence, and
`:baselines` runs every method.
"""

from ml_collections import ConfigDict

from spma_jax.experiment.config.variants import (
    TRAINED_BY_LWF,
    parsed,
    with_baselines,
    with_papers_settings,
    with_twenty_tasks,
)


def get_config(variant: str = "") -> ConfigDict:
    config = ConfigDict()
    config.protocol = "incremental"
    config.seeds = (1, 2, 3, 4, 5)
    config.num_tasks = 10
    config.data = dict(
        source="tiny-imagenet-200",
        class_order="seed",
        image_size=64,
        crop_padding=8,
        flip=True,
        mean=(0.485, 0.456, 0.406),
        std=(0.229, 0.224, 0.225),
    )
    config.presets = {name: dict(learning_rate=0.001) for name in TRAINED_BY_LWF}
    config.presets.dpcr.ridge = 2000.0
    with_papers_settings(config)
    if "twenty" in (variants := parsed(variant, "twenty", "baselines")):
        with_twenty_tasks(config, released_script=True)
    return with_baselines(config) if "baselines" in variants else config
