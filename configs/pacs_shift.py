"""Real shifts: from the photos of PACS to its art, cartoons and sketches in turn. For a CPU.

    spma-jax train --config=pacs_shift --workdir=runs/pacs

Run it beside the folder PACS (Li et al., 2017), which the GitHub repository
MachineLearning2020/Homework3-PACS holds. It fine-tunes a ViT-tiny at 80 px. `:tuning` runs five
values of each method's main setting on validation images, and `:budget` varies the number of
exemplars.
"""

from ml_collections import ConfigDict

from spma_jax.experiment.config.variants import parsed

# `er_kd`, with the optimizer and the jittered exemplars of `spma_plus`
_ER_KD_PLUS = (
    "er_kd@anchor=0.25@final_alpha=1@final_beta=1@falling_rate=True@muon=True@anchor_jitter=0.125"
)
# Each method's main setting: the values to try, and the best of them on validation images.
_TUNED = {
    "plain_ft@learning_rate": ((3e-6, 1e-5, 3e-5, 1e-4, 3e-4), 3e-5),
    "l2_sp@l2_sp": ((0.01, 0.1, 1, 10, 100), 1),
    "wise_ft@teacher_share": ((0.1, 0.25, 0.5, 0.75, 0.9), 0.5),
    "lp_ft@probe_share": ((0.1, 0.25, 0.5, 0.75, 0.9), 0.1),
    "er@anchor": ((0.3, 1, 3, 10, 30), 3),
    "er_kd@distillation": ((0.1, 0.3, 0.9, 2.7, 8.1), 0.9),
    "spma_og@geometry": ((0.01, 0.1, 1, 10, 100), 10),
    "spma_og@chart=0@geometry": ((0.01, 0.1, 1, 10, 100), 0.01),
    f"{_ER_KD_PLUS}@rate_factor": ((0.5, 1, 2, 4, 8), 2),
    "spma_plus@rate_factor": ((0.5, 1, 2, 4, 8), 2),
}


def get_config(variant: str = "") -> ConfigDict:
    variants = parsed(variant, "tuning", "budget")
    config = ConfigDict()
    config.protocol = "shift"
    config.methods = tuple(f"{row}={best}" for row, (_, best) in _TUNED.items())
    config.seeds = (1, 2, 3)
    config.teacher_epochs = 3
    config.epochs = 1
    config.batch_size = 16
    config.teacher_learning_rate = 2e-4
    config.learning_rate = 1e-4
    config.calibrate = False
    config.model = dict(pretrained="timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k")
    config.data = dict(source="PACS/photo", image_size=80, interpolation="bicubic", flip=True)
    config.data.new_sources = ("PACS/art_painting", "PACS/cartoon", "PACS/sketch")
    config.data.update(train_per_class=64, test_per_class=40, test_share=0.2)
    config.anchors = dict(per_class=16, batch_size=16)
    if "tuning" in variants:
        config.data.validation = True
        config.seeds = (0,)
        config.methods = tuple(f"{row}={v}" for row, (tried, _) in _TUNED.items() for v in tried)
    if "budget" in variants:
        # At its tuned weight, geometry would be too slight to tell the two apart.
        rows = ("er_kd@distillation=0.9", "spma_og@chart=0@geometry=1")
        config.methods = (*rows, *(f"{r}@anchors.per_class={n}" for r in rows for n in (1, 4, 64)))
    return config
