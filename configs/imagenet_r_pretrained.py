"""ImageNet-R in ten tasks on a frozen ViT-B/16, as in RanPAC's tables. It runs on a CPU.

    spma-jax train --config=imagenet_r_pretrained --workdir=runs/vit --config.data.source=imagenet-r

The folder has a subfolder for each class, of which a fifth is held out. For the published split,
give a folder with its train/ and test/.
"""

import numpy as np
from ml_collections import ConfigDict

from spma_jax.experiment.config.variants import published_vit_protocol


def get_config() -> ConfigDict:
    order = tuple(np.random.RandomState(1993).permutation(200).tolist())
    config = published_vit_protocol(source="imagenet-r", paper_order=order, test_share=0.2)
    config.model.pretrained = "timm/vit_base_patch16_224.augreg_in21k_ft_in1k"
    # The methods that train nothing see the central 224 px of 256.
    config.data.update(min_crop_area=0.05, flip=True)
    config.data.whole_photo = True
    return config
