"""Your own photos, from five a class. It needs no GPU, and trains no network.

    spma-jax train --config=photos --config.data.source=FOLDER --workdir=runs/photos

A frozen DINOv2-small (Apache 2.0) describes each photo, and linear discriminant analysis tells the
classes apart. `spma-jax update` adds classes or photos, and forgets nothing. See docs/tutorial.md.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.protocol = "incremental"
    config.methods = ("lda",)
    config.num_tasks = 1
    config.data = dict(source="photos", interpolation="bicubic")
    config.model = dict(pretrained="facebook/dinov2-small", trainable="none")
    config.presets = dict(fecam=dict(vit_form=True))
    config.diagnostics = False
    return config
