"""What the variants of several built-in configs have in common."""

from ml_collections import ConfigDict

from spma_jax.config.defaults import registry

TRAINED_BY_LWF = ("lwf", "sdc", "ldc", "adc", "dpcr")

_GATF = ("gatf", "gatf_released", "gatf_plus")


def with_baselines(config: ConfigDict) -> ConfigDict:
    """Sets the config to run every method of its protocol, all on the same training images."""
    config.methods = tuple(registry(config.protocol).METHODS)
    if config.protocol == "incremental":
        config.update(presets={name: {"holdout": 0.0} for name in _GATF})
    return config


def parsed(variant: str, *known: str) -> set[str]:
    """Splits a variant such as "small,baselines" into names, each of which must be `known`."""
    variants = set(variant.split(",")) - {""}
    if unknown := variants - set(known):
        raise ValueError(f"unknown variant {min(unknown)!r}; choose from {', '.join(known)}")
    if {"small", "medium"} <= variants:
        raise ValueError("the variants 'small' and 'medium' do not combine; choose one")
    return variants
