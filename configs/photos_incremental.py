"""Your own photos, a few dozen a class, on a pretrained ResNet-18. Runs on a CPU.

    spma-jax train --config=photos_incremental --config.data.source=FOLDER --workdir=runs/photos

It learns all the classes as one task, and `spma-jax update` adds more. See docs/tutorial.md.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.protocol = "incremental"
    config.methods = ("gatf",)
    config.num_tasks = 1
    config.epochs = 5
    config.batch_size = 16
    config.data = dict(source="photos", image_size=224, min_crop_area=0.35, flip=True)
    config.model = dict(pretrained="timm/resnet18.a1_in1k", feature_dim=256)
    # So few photos should move the pretrained features little, and give no BatchNorm statistics.
    config.first_learning_rate = config.learning_rate = 0.002
    config.head_rate_factor = 20.0
    config.milestones = (0.8,)
    config.frozen_statistics = True
    config.rotation = False
    config.anti_collapse = 0.0  # It needs a batch of more rows than features.
    config.transport = dict(expansion=2, refreshes=3, momentum=0.0, rate_factor=20.0)
    config.presets = dict(
        gatf=dict(anchoring=0.5, calibration=0.5),
        gatf_plus=dict(anchoring=0.5),
    )
    return config
