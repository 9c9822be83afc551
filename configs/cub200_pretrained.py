"""CUB-200-2011 in ten tasks on a frozen ViT-B/16, as in RanPAC's tables. It runs on a CPU.

    spma-jax train --config=cub200_pretrained --workdir=runs/vit --config.data.source=CUB_200_2011

The folder is the original download, unpacked. The published runs use another split of its photos.
"""

import numpy as np
from ml_collections import ConfigDict

from spma_jax.experiment.config.variants import published_vit_protocol


def get_config() -> ConfigDict:
    order = tuple(np.random.RandomState(1993).permutation(200).tolist())
    config = published_vit_protocol(source="CUB_200_2011", paper_order=order)
    config.model.pretrained = "timm/vit_base_patch16_224.augreg_in21k_ft_in1k"
    # The methods that train nothing see the central 224 px of 256.
    config.data.update(min_crop_area=0.05, flip=True)
    config.data.whole_photo = True
    return config
