"""What the variants of several built-in configs have in common."""

from ml_collections import ConfigDict

from spma_jax.methods import BY_NAME, FOR_PRETRAINED

TRAINED_BY_LWF = ("lwf", "sdc", "ldc", "adc", "dpcr")

_GATF = ("gatf", "gatf_released", "gatf_plus")
_OWN_OPTIMIZER = ("ewc", "pass_", "efc", "replay", "icarl", "wa", "der_pp", "spma_og")


def with_baselines(config: ConfigDict) -> ConfigDict:
    """Sets the config to run every method that needs no pretraining, all on the same images."""
    # In the other protocols, `fecam` needs a pretrained backbone too.
    left_out = (*FOR_PRETRAINED, *(() if config.protocol == "incremental" else ["fecam"]))
    config.methods = tuple(name for name in BY_NAME[config.protocol] if name not in left_out)
    if config.protocol == "incremental":
        with_no_holdout(config)
    return config


def with_no_holdout(config: ConfigDict) -> None:
    """Sets GATF's family to learn every training image, as the other methods do."""
    config.update(presets={name: {"holdout": 0.0, "holdout_examples": 0} for name in _GATF})


def with_papers_settings(config: ConfigDict) -> ConfigDict:
    """Sets what the papers' experiments do differently from our defaults."""
    # They keep a test image that repeats a training image, and cut photos to their centre.
    config.data.update(group_equal=False, fit="crop")
    if config.protocol == "incremental":
        # GATF's authors leave a tenth of each class unlearned, and the baselines' do not clip.
        config.update(presets={name: {"holdout": 0.1} for name in _GATF})
        for name in (*TRAINED_BY_LWF, *_OWN_OPTIMIZER):
            if "clip_norm" not in config.presets.get(name, {}):
                config.update(presets={name: {"clip_norm": 0.0}})
    return config


def with_twenty_tasks(config: ConfigDict, *, released_script: bool = False) -> None:
    """Sets 20 tasks. For those, GATF's released scripts drop the cycle terms and fine-tune."""
    config.num_tasks = 20
    if released_script:
        config.update(presets={"gatf_released": {"cycle": 0.0, "finetune_adapter": True}})


def published_vit_protocol(**data: object) -> ConfigDict:
    """Returns a config of ten tasks on a frozen ViT-B/16, as in RanPAC's tables."""
    config = ConfigDict()
    config.protocol = "incremental"
    config.methods = ("ncm", "lda", "ridge", "fecam", "ranpac")
    config.num_tasks = 10
    # Those runs leave the pixels in 0..1, although the weights expect -1..1.
    pixels = dict(interpolation="bicubic", mean=(0.0,) * 3, std=(1.0,) * 3)
    config.data = dict(image_size=224, fit="crop", group_equal=False, **pixels, **data)
    config.presets = {name: dict(balanced=False) for name in ("ncm", "lda", "ridge", "ranpac")}
    config.presets.ridge.penalty_from = config.presets.ranpac.penalty_from = "holdout"
    config.presets.fecam = dict(vit_form=True, balanced=False)
    config.diagnostics = config.calibrate = False
    # For the methods that train: RanPAC's first-task adaptation.
    config.model = dict(trainable="adapter")
    config.epochs = 20
    config.batch_size = 48
    config.first_learning_rate = config.learning_rate = 0.01
    config.cosine_decay = True
    config.warmup = config.clip_norm = config.anti_collapse = 0.0
    config.rotation = False
    return config


def parsed(variant: str, *known: str) -> set[str]:
    """Splits a variant such as "small,baselines" into names, each of which must be `known`."""
    variants = set(variant.split(",")) - {""}
    if unknown := variants - set(known):
        raise ValueError(f"unknown variant {min(unknown)!r}; choose from {', '.join(known)}")
    if {"small", "medium"} <= variants:
        raise ValueError("the variants 'small' and 'medium' do not combine; choose one")
    return variants
