"""An experiment's identity: the settings and data that two launches must share to be the same."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from spma_jax.settings.fields import flatten
from spma_jax.settings.run import Settings, is_own, preset_field, split_variant

# Settings by their dotted name, in groups: those that all methods share, and each one's own.
Identity = dict[str, dict[str, Any]]

# Fields that name files. The identity holds a digest of their content instead of the path.
PATH_FIELDS = ("data.source", "data.new_sources", "model.pretrained", "model.factory")

_FREE_TO_CHANGE = {
    *("seeds", "methods", "checkpoint_seconds", "log_every", "diagnostics"),
    *("steps_per_dispatch", "data.stream_above_gb", *PATH_FIELDS),
    *("calibrate", "keep_tasks", "wandb_project", "base", "data.check_scale"),
}


def is_shared(path: str) -> bool:
    """Returns True for a field that alters every method's results."""
    return path not in _FREE_TO_CHANGE and not path.startswith(("presets.", "sweep."))


def shared_identity(settings: Settings) -> dict[str, Any]:
    """The settings that alter every method's results, as JSON."""
    fields = {path: value for path, (value, _) in flatten(settings).items() if is_shared(path)}
    return json.loads(json.dumps(fields))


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
    """Returns (name, first value, second value) where shared or `methods` settings differ."""
    if first["shared"]["protocol"] != (protocol := second["shared"]["protocol"]):
        return [("protocol", first["shared"]["protocol"], protocol)]
    found = []
    for group in ("shared", *sorted(first.keys() & second.keys() & set(methods))):
        a, b = first[group], second[group]
        for name in a | b:
            # A user's own method gains any field that is added to the settings that it extends.
            is_added = name.startswith("presets.") and not (name in a and name in b)
            if a.get(name) != b.get(name) and not is_added:
                found.append((name, a.get(name), b.get(name)))
    return found
