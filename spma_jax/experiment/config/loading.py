"""Finds config files, completes them with the defaults, and applies overrides."""

import dataclasses
import inspect
import re
import runpy
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from spma_jax.experiment.config.sweeps import swept_type, with_checked_sweep
from spma_jax.model.defaults import defaults, field_type
from spma_jax.settings import fields
from spma_jax.settings.run import Settings
from spma_jax.system.errors import UsageError, unknown


def get_config(name: str) -> ConfigDict:
    """Returns a config with every field present, locked against typos.

    Args:
      name: a built-in config such as "cifar10_shift", or the path of a .py file that defines
        `get_config`. A suffix such as ":small" is passed to that function.
    """
    return completed(as_written(name))


def as_written(name: str) -> ConfigDict:
    """Returns the config of that name, with only the fields that its file sets."""
    head, extension, tail = name.rpartition(".py")
    rest, _, variant = tail.partition(":")
    path = Path(head + extension + rest).expanduser() if extension else _built_in(rest)
    if not path.is_file():
        raise UsageError(f"config file {str(path)!r} does not exist")
    config = _execute(path, variant)
    to_settings(config)
    if path.resolve().parent == _built_in_folder():
        config.base = f"{path.stem}:{variant}" if variant else path.stem
    return config


def completed(config: ConfigDict) -> ConfigDict:
    """Adds every field that the config leaves out, in place, and locks it."""
    resolved = dataclasses.asdict(to_settings(config))
    with config.unlocked():
        _complete(config, resolved)
    return config.lock()


def to_settings(config: ConfigDict) -> Settings:
    """Checks a config and freezes it. Fields that it leaves out take their defaults."""
    if not isinstance(config, ConfigDict):
        raise UsageError(f"a config must be an ml_collections.ConfigDict, got {config!r}")
    settings = fields.freeze(_defaults(config), config.to_dict())
    for name, value in (own := settings.presets.own).items():
        path, value = f"presets.own.{name}", value.item() if hasattr(value, "item") else value
        own[name] = fields.checked(path, value, field_type(settings.protocol, path))
    return with_checked_sweep(settings)


def override(config: ConfigDict, path: str, text: str) -> None:
    """Sets the field at a dotted `path` from the text of a command-line flag."""
    if swept := re.fullmatch(r"sweep\.(?:(grid)|variants\.[^.]+)\.(.+)", path):
        kind = swept_type(_defaults(config), swept[2])
        kind = types.GenericAlias(tuple, (kind, ...)) if swept[1] else kind
    else:
        kind = field_type(config.protocol, path)
    with config.unlocked(), config.ignore_type():
        config.update(fields.nested({path: fields.checked(path, text, kind, from_text=True)}))


def _defaults(config: ConfigDict) -> Settings:
    return defaults(str(config.get("protocol", "")))


def _built_in_folder() -> Path:
    # A wheel holds the configs inside the package, and a checkout beside it.
    package = Path(__file__).resolve().parents[2]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def _built_in(name: str) -> Path:
    paths = {path.stem: path for path in _built_in_folder().glob("*.py")}
    if name not in paths:
        raise unknown("config", name, paths)
    return paths[name]


def _execute(path: Path, variant: str) -> ConfigDict:
    try:
        make = runpy.run_path(str(path)).get("get_config")
        if make is None:
            raise ValueError("it defines no get_config()")
        if variant and not inspect.signature(make).parameters:
            raise ValueError(f"it has no variants, but {variant!r} was asked for")
        return make(variant) if variant else make()
    except Exception as error:
        raise UsageError(f"cannot load {path}: {type(error).__name__}: {error}") from error


def _complete(config: ConfigDict, resolved: Mapping[str, Any]) -> None:
    """Adds missing fields to `config` in place, so that references between fields stay live."""
    for name, value in resolved.items():
        if isinstance(value, Mapping) and name in config:
            _complete(config[name], value)
        elif name not in config or type(config[name]) is not type(value):
            # Also retypes a field: `weight_decay = 0` would refuse a later 0.1.
            if name in config:
                del config[name]
            config[name] = value
