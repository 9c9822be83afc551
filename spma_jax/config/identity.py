"""An experiment's identity: the settings and data that two launches must share to be the same."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any

from spma_jax.config.defaults import defaults
from spma_jax.config.fields import flatten
from spma_jax.config.settings import Settings, is_own, preset_field, split_variant

# Settings by their dotted name, in groups: those that all methods share, and each one's own.
Identity = dict[str, dict[str, Any]]

# Fields that name files. The identity holds a digest of their content instead of the path.
PATH_FIELDS = ("data.source", "data.new_sources", "model.pretrained", "model.factory")

_FREE_TO_CHANGE = {
    *("seeds", "methods", "checkpoint_seconds", "log_every", "diagnostics"),
    *("steps_per_dispatch", "data.stream_above_gb", *PATH_FIELDS),
    *("calibrate", "keep_tasks", "wandb_project", "corrected"),
}


def shared_identity(settings: Settings) -> dict[str, Any]:
    """The settings that alter every method's results, as JSON."""
    fields = {path: value for path, (value, _) in flatten(settings).items()}
    free = _FREE_TO_CHANGE | {path for path in fields if path.startswith(("presets.", "sweep."))}
    return json.loads(json.dumps({path: fields[path] for path in fields if path not in free}))


def method_identity(
    name: str, preset: Mapping[str, Any], changes: Mapping[str, Any]
) -> dict[str, Any]:
    """A method's own settings, and the shared ones that its variant changes, as JSON."""
    owner = name if "@" in name or is_own(name) else preset_field(name)
    values = {f"presets.{owner}.{field}": value for field, value in preset.items()}
    return json.loads(json.dumps(values | {f"{name}: {path}": v for path, v in changes.items()}))


def config_values(identity: Identity, name: str) -> dict[str, Any]:
    """The values that an identity holds for one method, by their paths in a config."""
    values = {}
    for key, value in identity.get(name, {}).items():
        if key.startswith("presets."):
            values[f"presets.{preset_field(name)}.{key.rpartition('.')[2]}"] = value
        elif key.startswith(f"{name}: "):
            values[key.removeprefix(f"{name}: ")] = value
    return values


def content_key(name: str) -> str:
    """Returns the identity's key for the digest of a field's file, or of a user's own method."""
    return f"the content of {split_variant(name)[0]}"


def differences(
    first: Identity, second: Identity, methods: Iterable[str]
) -> list[tuple[str, Any, Any]]:
    """Returns (name, first value, second value) for each shared or `methods` setting that differs.

    A field that an older identity lacks counts as its default.
    """
    if first["shared"]["protocol"] != (protocol := second["shared"]["protocol"]):
        return [("protocol", first["shared"]["protocol"], protocol)]
    common = sorted(first.keys() & second.keys() & set(methods))
    presets = dataclasses.asdict(defaults(protocol).presets)
    usual = {"shared": shared_identity(defaults(protocol))}
    usual |= {name: method_identity(name, presets[preset_field(name)], {}) for name in common}
    found = []
    for group, default in usual.items():
        a, b = default | first[group], default | second[group]
        found += [(name, a.get(name), b.get(name)) for name in a | b if a.get(name) != b.get(name)]
    return found
