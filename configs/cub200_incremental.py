"""GATF's CUB-200 experiment: 10 tasks of 20 birds, on a pretrained network. It wants a GPU.

    spma-jax train --config=cub200_incremental --workdir=runs/cub200 \\
      --config.data.source=CUB_200_2011

The folder is the original download, unpacked. The variant `:twenty` is the longer sequence, and
`:baselines` runs every method. docs/gatf.md has our departures.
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
        source="CUB_200_2011",
        image_size=224,
        min_crop_area=0.08,
        flip=True,
        mean=(0.485, 0.456, 0.406),
        std=(0.229, 0.224, 0.225),
    )
    config.data.whole_photo = True
    config.model = dict(feature_dim=32)
    # The rates were tuned for torchvision's weights, which are far smaller than timm's own.
    config.model.pretrained = "timm/resnet18.tv_in1k"
    config.first_learning_rate = config.learning_rate = 0.01
    config.head_rate_factor = 10.0
    config.transport = dict(rate_factor=5.0)
    config.presets = dict(
        gatf=dict(anchoring=0.5, calibration=0.5),
        gatf_released=dict(anchoring=0.5, calibration=0.5, cycle=0.5, pairwise=0.0),
        gatf_plus=dict(anchoring=0.5),
        adagauss=dict(anchoring=0.3),
    )
    for name in TRAINED_BY_LWF:  # as ADC was published
        config.presets[name] = dict(learning_rate=0.005, distillation=20.0)
    # As published for ImageNet's photos
    config.presets.pass_ = dict(temperature=1.0, first_adam_rate=0.0)
    config.presets.efc = dict(learning_rate=1e-5, head_rate_factor=10.0)
    with_papers_settings(config)
    if "twenty" in (variants := parsed(variant, "twenty", "baselines")):
        with_twenty_tasks(config)
        # As in AdaGauss's script for 20 tasks. No other method here fine-tunes its residual.
        config.presets.adagauss.anchoring = 1.0
        config.transport.finetune_learning_rate = 0.1
    return with_baselines(config) if "baselines" in variants else config
