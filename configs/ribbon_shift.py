"""A warped ribbon seen through two input maps, after the SPMA paper's Table 3. Runs on a CPU.

    spma-jax train --config=ribbon_shift --workdir=runs/ribbon

`make demo` runs it.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.protocol = "shift"
    config.methods = ("plain_ft", "anchor_ce", "old_geometry", "spma_og")
    config.seeds = (7, 8, 9)
    config.teacher_epochs = 30
    config.epochs = 20
    config.batch_size = 128
    config.data = dict(source="ribbon")
    config.model = dict(backbone="mlp", width=128, feature_dim=32)
    config.anchors = dict(per_class=64, batch_size=64)
    return config
