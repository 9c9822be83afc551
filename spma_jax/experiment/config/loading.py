"""Finds config files, completes them with the defaults, and applies overrides."""

import dataclasses
import inspect
import re
import runpy
import types
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

from spma_jax.experiment.config.sweeps import swept_type, with_checked_sweep
from spma_jax.method.base import Method, name_of
from spma_jax.model.recipes.defaults import defaults, field_at, with_values
from spma_jax.model.recipes.own_method import GivenMethod
from spma_jax.networks.own import GivenBackbone, backbone_name
from spma_jax.settings.fields import Text, Values, checked, nested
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
        raise UsageError(
            f"config file {str(path)!r} does not exist. `spma-jax fields` lists the built-in "
            "configs."
        )
    config = _execute(path, variant)
    to_settings(config)
    if path.resolve().parent == _built_in_folder():
        config.base = f"{path.stem}:{variant}" if variant else path.stem
    return config


class Config(ConfigDict):
    """A ConfigDict whose `model`, or `model.backbone`, may be set to a Flax module."""

    def __setitem__(self, key: str, value: object) -> None:
        if not _is_module(value) or key not in ("model", "backbone"):
            super().__setitem__(key, value)
        elif key == "model":
            self.model.backbone = value
        else:
            with self.ignore_type():
                super().__setitem__(key, value)


class Objects(NamedTuple):
    """What a config holds beside plain values."""

    methods: dict[str, GivenMethod]  # by their names
    backbone: GivenBackbone | None

    @classmethod
    def of(cls, config: ConfigDict) -> "Objects":
        methods, model = config.get("methods"), config.get("model")
        listed = methods if isinstance(methods, tuple | list) else ()
        backbone = model.get("backbone") if isinstance(model, ConfigDict) else model
        named = {entry_name(entry): entry for entry in listed if not isinstance(entry, str)}
        return cls(named, backbone if _is_module(backbone) else None)


def completed(config: ConfigDict) -> ConfigDict:
    """Adds every field that the config leaves out, in place, and locks it."""
    resolved, objects = dataclasses.asdict(to_settings(config)), Objects.of(config)
    if objects.methods:
        resolved["methods"] = tuple(config.methods)
    with config.unlocked():
        _complete(config, resolved)
    for section in (config, config.model):
        object.__setattr__(section, "__class__", Config)
    if objects.backbone is not None:
        config.model.update(backbone=objects.backbone, factory="")
    return config.lock()


def to_settings(config: ConfigDict) -> Settings:
    """Checks a config and freezes it, with names for its objects and defaults for what it lacks."""
    if not isinstance(config, ConfigDict):
        raise UsageError(f"a config must be an ml_collections.ConfigDict, got {config!r}")
    values, objects = config.to_dict(), Objects.of(config)
    if objects.methods:
        values["methods"] = [entry_name(entry) for entry in values["methods"]]
    if objects.backbone is not None:
        model = values["model"] if isinstance(values["model"], dict) else {}
        if model.get("factory"):
            raise UsageError("set only one of model.factory and a module as the backbone")
        model.pop("backbone", None)
        values["model"] = model | {"factory": backbone_name(objects.backbone)}
    return with_checked_sweep(with_values(_defaults(config), values))


def override(config: ConfigDict, path: str, text: str) -> None:
    """Sets the field at a dotted `path` from the text of a command-line flag."""
    if swept := re.fullmatch(r"sweep\.(?:(grid)|variants\.[^.]+)\.(.+)", path):
        kind = swept_type(_defaults(config), swept[2])
        kind = types.GenericAlias(tuple, (kind, ...)) if swept[1] else kind
    else:
        kind = field_at(config.protocol, path).kind
    with config.unlocked(), config.ignore_type():
        config.update(nested({path: checked(path, Text(text), kind)}))


def _is_module(value: object) -> bool:
    return callable(value[0] if isinstance(value, tuple) and value else value)


def entry_name(entry: object) -> str:
    if isinstance(entry, Method):
        return name_of(entry)
    if isinstance(entry, type) and issubclass(entry, Method):
        return entry.__name__
    if not isinstance(entry, str):
        raise UsageError(f"methods must hold names, or objects or classes of Method, got {entry!r}")
    return entry


def _defaults(config: ConfigDict) -> Settings:
    return defaults(str(config.get("protocol", "")))


def _built_in_folder() -> Path:
    # A wheel holds the configs inside the package, and a checkout beside it.
    package = Path(__file__).resolve().parents[2]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def built_in_configs() -> dict[str, Path]:
    """Returns the file of each built-in config, by its name."""
    return {path.stem: path for path in sorted(_built_in_folder().glob("*.py"))}


def _built_in(name: str) -> Path:
    paths = built_in_configs()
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


def _complete(config: ConfigDict, resolved: Values) -> None:
    """Adds missing fields to `config` in place, so that references between fields stay live."""
    for name, value in resolved.items():
        if isinstance(value, dict) and isinstance(config.get(name), ConfigDict):
            _complete(config[name], value)
        elif name not in config or type(config[name]) is not type(value):
            # Also retypes a field: `weight_decay = 0` would refuse a later 0.1.
            if name in config:
                del config[name]
            config[name] = value
