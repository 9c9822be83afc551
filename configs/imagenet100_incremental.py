"""GATF's ImageNet-100 experiment: 10 tasks of 10 classes. It wants a GPU or TPU.

    spma-jax train --config=imagenet100_incremental --workdir=runs/imagenet100 \\
      --config.data.source=imagenet

The folder is ImageNet, or just these classes of it. Their decoded images take 60 GB of disk.
The variant `:twenty` is the longer sequence, and `:baselines` runs every method.
"""

from ml_collections import ConfigDict

from spma_jax.experiment.config.variants import (
    TRAINED_BY_LWF,
    parsed,
    with_baselines,
    with_papers_settings,
    with_twenty_tasks,
)

# WordNet ids, in the order in which the paper learns them.
_CLASSES = """
n03710193 n03089624 n04152593 n01806567 n02107574 n04409515 n04599235 n03657121 n03942813 n04026417
n02640242 n04591157 n01689811 n07614500 n03085013 n01882714 n02112706 n04266014 n02786058 n02526121
n03141823 n03775071 n04074963 n01531178 n04428191 n02096177 n02091467 n02971356 n02116738 n03017168
n02002556 n04355933 n02840245 n04371430 n01774384 n03223299 n04399382 n02088094 n02033041 n02814860
n04604644 n02669723 n03884397 n03250847 n04153751 n03016953 n02101388 n01914609 n02128385 n03075370
n02363005 n09468604 n02011460 n03785016 n12267677 n12768682 n12620546 n01537544 n03532672 n03691459
n02749479 n02105056 n02279972 n04442312 n02107908 n02229544 n04525305 n02102318 n15075141 n01514668
n04550184 n02115913 n02094258 n07892512 n01984695 n01990800 n02948072 n02112137 n02123597 n02917067
n03485407 n03759954 n02280649 n03290653 n01775062 n03527444 n03967562 n01744401 n02128757 n01729322
n03000247 n02950826 n03891332 n07831146 n02536864 n03697007 n02120079 n02951585 n03109150 n02168699
"""


def get_config(variant: str = "") -> ConfigDict:
    config = ConfigDict()
    config.protocol = "incremental"
    config.seeds = (1, 2, 3, 4, 5)
    config.num_tasks = 10
    config.data = dict(
        source="imagenet",
        paper_classes=tuple(_CLASSES.split()),
        image_size=224,
        min_crop_area=0.08,
        flip=True,
        mean=(0.485, 0.456, 0.406),
        std=(0.229, 0.224, 0.225),
    )
    config.data.whole_photo = True
    config.model = dict(stem="imagenet")
    config.presets = {name: dict(distillation=5.0) for name in TRAINED_BY_LWF}
    config.presets.dpcr.ridge = 2000.0
    config.presets.efc = dict(learning_rate=1e-5, head_rate_factor=10.0)
    config.presets.pass_ = dict(temperature=1.0, first_adam_rate=0.0)
    with_papers_settings(config)
    if "twenty" in (variants := parsed(variant, "twenty", "baselines")):
        with_twenty_tasks(config)
    return with_baselines(config) if "baselines" in variants else config
