"""Your own photos of the same classes in an old and a new domain. Runs on a CPU.

    spma-jax train --config=photos_shift --workdir=runs/photos \\
      --config.data.source=OLD_FOLDER --config.data.new_sources=NEW_FOLDER

`spma-jax update` adds further domains. See docs/tutorial.md.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.protocol = "shift"
    config.methods = ("spma_og",)  # On a few photos, `spma_plus` learns too little of the new ones.
    config.teacher_epochs = 5
    config.epochs = 3
    config.batch_size = 16
    config.teacher_learning_rate = 3e-4
    config.learning_rate = 1e-4
    config.data = dict(source="photos", image_size=224, min_crop_area=0.35, flip=True)
    config.model = dict(pretrained="timm/resnet18.a1_in1k")
    config.anchors = dict(per_class=16, batch_size=16)
    return config
