"""Does a backbone that goes on learning pay, where pretraining fits the data poorly? For a CPU.

    spma-jax train --config=poor_fit:sketches --workdir=runs/sketch
    spma-jax train --config=poor_fit:birds --workdir=runs/cub

The sources are the folders PACS/sketch and CUB_200_2011/images.
It compares frozen heads, first-task adaptation, SLCA and `gatf_lora`, on a ViT-tiny at 112 px.
`:tuning` runs the candidates for their settings instead, on validation images.
"""

from ml_collections import ConfigDict

from spma_jax.experiment.config.variants import parsed

_FROZEN = ("ncm", "lda", "ranpac")


def _rows(adapted: float, gatf_lora: float, slca: float) -> tuple[str, ...]:
    """The methods that train, each at its rate."""
    return (
        f"lda@adapt=True@first_learning_rate={adapted}",
        f"gatf_lora@first_learning_rate={gatf_lora}@learning_rate={gatf_lora}",
        f"slca@model.trainable=all@learning_rate={slca}",
    )


def get_config(variant: str = "") -> ConfigDict:
    variants = parsed(variant, "sketches", "birds", "tuning")
    config = ConfigDict()
    config.protocol = "incremental"
    config.methods = (*_FROZEN, *_rows(adapted=0.03, gatf_lora=0.1, slca=0.0003))
    config.seeds = (1, 2, 3)
    config.num_tasks = 3
    config.epochs = 4
    config.batch_size = 16
    config.model = dict(pretrained="timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k")
    config.model.trainable = "lora"
    config.data = dict(source="PACS/sketch", image_size=112, interpolation="bicubic", flip=True)
    config.data.update(class_order="seed", train_per_class=80, test_per_class=40, test_share=0.2)
    config.cosine_decay = True
    config.rotation = config.diagnostics = config.calibrate = False
    config.presets = dict(lda=dict(head="linear"), gatf_lora=dict(head="linear"))
    if "birds" in variants:
        config.data.update(source="CUB_200_2011/images", num_classes=20, train_per_class=30)
        config.data.class_order = "sorted"
        config.num_tasks = 4
        config.methods = (*_FROZEN, *_rows(adapted=0.1, gatf_lora=0.03, slca=0.0001))
    if "tuning" in variants:
        config.data.validation = True
        config.seeds = (0,)
        config.methods = ("lda", *_rows(0.03, 0.03, 0.0001), *_rows(0.1, 0.1, 0.0003))
    return config
