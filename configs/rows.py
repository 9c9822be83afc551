"""Your own embeddings, from one a class. It needs no GPU, and trains no network.

    spma-jax train --config=rows --config.data.source=embeddings.npz --workdir=runs/rows

The source has the arrays x_train and y_train, in an .npz file or as a folder of .npy files. The
model can go on to learn, merge and forget. See docs/heads.md.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.protocol = "incremental"
    config.methods = ("random_ridge",)
    config.num_tasks = 1
    config.data = dict(source="rows.npz")
    config.model = dict(trainable="none")
    config.presets = dict(fecam=dict(vit_form=True))
    config.diagnostics = False
    return config
