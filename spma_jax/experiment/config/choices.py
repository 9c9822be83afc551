"""Tells what the user chose from what a config merely has, and resumes a workdir's settings."""

import dataclasses
import logging
from collections.abc import Collection, Mapping
from typing import Any

from ml_collections import ConfigDict

from spma_jax.experiment.config.loading import as_written, to_settings
from spma_jax.model.defaults import defaults
from spma_jax.settings.fields import freeze, leaves, nested
from spma_jax.settings.identity import PATH_FIELDS, config_values, is_shared
from spma_jax.settings.run import Settings, is_own, preset_field
from spma_jax.storage.format1 import stored_settings
from spma_jax.system.errors import brief

logger = logging.getLogger(__name__)

# A launch fills these in from the data, the device or the pretrained weights.
_FILLED_IN = ("precision", "data.pixel_range", "data.standardize")
_FROM_THE_WEIGHTS = ("model.", "data.mean", "data.std", "data.image_size")


@dataclasses.dataclass(frozen=True)
class Choices:
    """The fields of a config that the user has set, by a flag, in a file or in Python."""

    changed: Mapping[str, Any]  # for each field that differs from the base config, the base's value
    stated: frozenset[str]  # those, and any that a flag or a file sets to the base's value
    # For a field of the user's own file, the methods that the file names.
    meant_for: Mapping[str, tuple[str, ...]]

    @classmethod
    def of(
        cls,
        config: ConfigDict,
        written: Mapping[str, Any] | None = None,
        flags: Collection[str] = (),
    ) -> "Choices":
        """`written` are the values that the config's file sets, and `flags` the paths set since."""
        settings = to_settings(config)
        base = to_settings(as_written(settings.base)) if settings.base else None
        usual = values_of(base or defaults(settings.protocol))
        now = values_of(settings)
        changed = {path: usual.get(path) for path in now if now[path] != usual.get(path)}
        written = config.to_dict() if written is None else written
        # A completed config has every field, `base` among them, whatever its user has set.
        in_file = set() if "base" in written else leaves(written).keys() - set(flags)
        methods = tuple(written.get("methods", defaults(settings.protocol).methods))
        return cls(
            changed, frozenset({*changed, *in_file, *flags}), dict.fromkeys(in_file, methods)
        )


def values_of(settings: Settings) -> dict[str, Any]:
    """Returns every field's value by its dotted path."""
    return leaves(dataclasses.asdict(settings))


def resumed(
    given: Settings, choices: Choices, record: Mapping[str, Any], started: Collection[str]
) -> Settings:
    """Returns `given` with a workdir's stored values, wherever the user has stated none.

    Args:
      given: the settings of this launch.
      choices: what the user has set of them. The workdir later refuses any that contradicts it.
      record: the workdir's config.json.
      started: the methods that have a checkpoint or a result. Others take today's presets.
    """
    if record["config"]["protocol"] != given.protocol:
        return given
    now, stored = values_of(given), values_of(stored_settings(record["config"]))
    met = tuple(f"presets.{preset_field(name)}." for name in started if not is_own(name))
    kept = {
        path: value
        for path, value in stored.items()
        if is_shared(path) or path in PATH_FIELDS or path.startswith(met)
    }
    # All of a user's own methods share one preset, so it can follow the stored values of only one.
    own = [entry for entry in given.methods if is_own(entry)]
    for name in started:
        is_only_own = len(own) == 1 and f"/{own[0]}".endswith(f"/{name}")
        if "@" not in name and (is_only_own or not is_own(name)):
            values = config_values(record["identity"], name)
            kept |= {path: value for path, value in values.items() if path.startswith("presets.")}
    kept = {
        path: tuple(value) if isinstance(value, list) else value
        for path, value in kept.items()
        if path not in choices.stated and not path.startswith("data.row_")
    }
    settings = freeze(given, nested(kept))
    derived = _FILLED_IN + (_FROM_THE_WEIGHTS if settings.model.pretrained else ())
    differing = [
        f"{path}={brief(value)}"
        for path, value in kept.items()
        if now.get(path, value) != value and not path.startswith(derived)
    ]
    if differing:
        logger.warning(f"this workdir keeps the settings that it stored: {', '.join(differing)}")
    return settings
