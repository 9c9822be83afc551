"""GATF's CIFAR-100 experiment: 10 tasks of 10 classes, five seeds. It wants a GPU or TPU.

    spma-jax train --config=cifar100_incremental --workdir=runs/c100

`:small` is for a CPU: 4 tasks of 5 classes with 250 training images each, at width 16, for 20
epochs. `:medium` has 10 tasks of 5 classes with all their images, the strided stem and 6 epochs.
`:reduced` has all 100 classes and the strided stem at width 32, with AutoAugment for 35 epochs.
`:reduced,tuning` tries its weights on validation images. `:twenty` has 20 tasks, and `:ablation`
the paper's four ablations. `:baselines` runs every method that needs no pretraining, and has
settings for the short schedule of `:small` alone. Variants combine: `:small,baselines`.
"""

import numpy as np
from ml_collections import ConfigDict

from spma_jax.experiment.config.variants import (
    TRAINED_BY_LWF,
    parsed,
    with_baselines,
    with_no_holdout,
    with_papers_settings,
    with_twenty_tasks,
)


def get_config(variant: str = "") -> ConfigDict:
    variants = parsed(
        variant, "small", "medium", "reduced", "tuning", "twenty", "ablation", "baselines"
    )
    config = ConfigDict()
    config.protocol = "incremental"
    config.methods = ("gatf", "gatf_released", "adagauss", "finetune")
    config.seeds = (1, 2, 3, 4, 5)
    config.num_tasks = 10
    config.epochs = 200
    config.batch_size = 256
    config.data = dict(
        source="tfds:cifar100",
        paper_order=tuple(np.random.RandomState(1993).permutation(100).tolist()),
        crop_padding=4,
        flip=True,
        trivial_augment=True,
        mean=(0.5071, 0.4867, 0.4408),
        std=(0.2675, 0.2565, 0.2761),
    )
    config.model = dict(backbone="resnet18", stem="cifar", width=64, feature_dim=64)

    if "small" in variants:
        config.methods = ("gatf", "gatf_released", "adagauss")
        config.seeds = (1, 2, 3)
        config.num_tasks = 4
        config.epochs = 20
        config.batch_size = 128
        config.data.num_classes = 20
        config.data.train_per_class = 250
        config.data.test_per_class = 100
        config.model.width = 16
        config.model.feature_dim = 32
        # So short a schedule needs a higher rate, and a looser hold on the old features.
        config.learning_rate = 0.1
        config.presets = dict(
            gatf=dict(anchoring=0.5, calibration=0.5),
            gatf_released=dict(anchoring=0.5, calibration=0.5, cycle=0.2),
            gatf_plus=dict(anchoring=0.5),
            adagauss=dict(anchoring=1.0),
        )
        for name in ("ewc", "pass_", "efc", *TRAINED_BY_LWF):
            config.presets[name] = dict(epoch_share=1.0, batch_share=1.0)
        for name in ("replay", "icarl", "wa", "der_pp", "spma_og"):
            config.presets[name] = dict(epoch_share=1.0, batch_share=0.75)
        config.presets.der_pp.batch_share = 0.25
        # Chosen with `data.validation`, as docs/results.md describes.
        config.presets.ewc.update(clip_norm=1.0, penalty=60.0)
        config.presets.efc.update(learning_rate=3e-4, head_rate_factor=10.0)
        config.presets.pass_.update(distillation=3.0, prototypes=0.5, temperature=1.0)
        config.presets.fecam = dict(head="linear")
        config.presets.replay.learning_rate = 0.03
        config.presets.icarl.learning_rate = 0.03
        config.presets.der_pp.learning_rate = 0.1
        config.presets.spma_og.learning_rate = 0.01
        config.memory = dict(size=400)  # 20 a class, as at full size
    if variants & {"medium", "reduced"}:
        config.learning_rate = 0.1
        config.batch_size = 128
        config.data.trivial_augment = False
        config.model.stem = "imagenet"
        config.transport = dict(finetune_learning_rate=0.1)
        # Each size chose its weights from two or three values, on one seed's validation images.
        config.presets = dict(
            gatf=dict(anchoring=2.0, calibration=2.0),
            gatf_released=dict(anchoring=2.0, calibration=2.0, cycle=0.8),
            gatf_plus=dict(anchoring=2.0),
            adagauss=dict(anchoring=1.5 if "medium" in variants else 2.0),
        )
    if "medium" in variants:
        config.methods = ("gatf", "gatf_released", "gatf_plus", "adagauss")
        config.seeds = (11, 12, 13)
        config.epochs = 6
        config.milestones = (0.67, 0.84)
        config.data.num_classes = 50
        config.model.update(width=16, feature_dim=32)
        config.transport.update(momentum=0.67, max_batches=4, num_samples=2000)
    with_papers_settings(config)
    if "reduced" in variants:
        config.methods = ("gatf", "gatf_plus", "adagauss")
        config.seeds = (1, 2, 3)
        config.epochs = 40 if "tuning" in variants else 35
        config.cosine_decay = config.data.auto_augment = True
        config.model.width = 32
        # The paper's shares of the transport map's fine-tuning, which has half of the epochs.
        config.transport.finetune_milestones = tuple(config.epochs * n // 20 for n in (3, 6, 9))
        with_no_holdout(config)
    if "tuning" in variants:
        tried = "gatf@anchoring={0}@calibration={0} gatf_plus@anchoring={0} adagauss@anchoring={0}"
        config.methods = tuple(row for each in (0.7, 2, 5) for row in tried.format(each).split())
        config.seeds = (0,)
        config.num_tasks = 5
        config.diagnostics = False
        config.data.update(validation=True, num_classes=50)
    if "twenty" in variants:
        with_twenty_tasks(config, released_script=True)
    if "baselines" in variants:
        with_baselines(config)
    if "ablation" in variants:
        rows = ("gatf@decoupled", "gatf@no_anchor", "gatf@finetuned", "gatf@full")
        beside = ("gatf_plus",) if "reduced" in variants else ()
        config.methods = (*(config.methods if "baselines" in variants else beside), *rows)
    return config
