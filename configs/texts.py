"""Your own texts, from one a class. It needs no GPU, and trains no network.

    spma-jax train --config=texts --config.data.source=tickets.csv --workdir=runs/tickets

A frozen MiniLM (Apache 2.0) describes each text, and ridge regression on a random layer tells the
classes apart. Its model can go on to learn, merge and forget. See docs/texts.md.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.protocol = "incremental"
    config.methods = ("random_ridge",)
    config.num_tasks = 1
    config.data = dict(source="texts.csv")
    config.model = dict(pretrained="sentence-transformers/all-MiniLM-L6-v2", trainable="none")
    config.presets = dict(fecam=dict(vit_form=True))
    config.diagnostics = False
    return config
