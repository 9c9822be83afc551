"""What makes two launches the same experiment."""

import json
from collections.abc import Iterable
from typing import Any

from spma_jax.config.fields import flatten
from spma_jax.config.loading import DEFAULTS
from spma_jax.config.settings import Settings, is_own, preset_field, split_variant

# Settings by their dotted name, in groups: those that all methods share, and each one's own.
Identity = dict[str, dict[str, Any]]

# A digest of each file's content stands for its path.
PATH_FIELDS = ("data.source", "data.new_sources", "model.pretrained", "model.factory")

_FREE_TO_CHANGE = {
    *("seeds", "methods", "checkpoint_seconds", "log_every", "diagnostics"),
    *("steps_per_dispatch", "data.stream_above_gb", *PATH_FIELDS),
}


def identity_of(settings: Settings, methods: Iterable[str]) -> Identity:
    """The settings that alter results, as JSON. A preset binds once its method is asked for."""
    shared = {
        path: value
        for path, (value, _) in flatten(settings).items()
        if path not in _FREE_TO_CHANGE and not path.startswith(("presets.", "sweep."))
    }
    groups = {"shared": shared}
    for name in methods:
        changed = {f"{name}: {path}": value for path, value in settings.changed_by(name).items()}
        groups[name] = _preset_values(name, settings.preset(name)) | changed
    return json.loads(json.dumps(groups))


def config_values(identity: Identity, name: str) -> dict[str, Any]:
    """What the group of a method holds, by the paths of a config."""
    values = {}
    for key, value in identity.get(name, {}).items():
        if key.startswith("presets."):
            values[f"presets.{preset_field(name)}.{key.rpartition('.')[2]}"] = value
        elif key.startswith(f"{name}: "):
            values[key.removeprefix(f"{name}: ")] = value
    return values


def _preset_values(name: str, preset: Any) -> dict[str, Any]:
    is_plain = name == split_variant(name)[0] and not is_own(name)
    fields = flatten(preset, f"presets.{preset_field(name) if is_plain else name}.")
    return json.loads(json.dumps({path: value for path, (value, _) in fields.items()}))


def content_key(name: str) -> str:
    """Where an identity holds the digest of a field's file, or of a user's own method."""
    return f"the content of {split_variant(name)[0]}"


def differences(
    first: Identity, second: Identity, methods: Iterable[str]
) -> list[tuple[str, Any, Any]]:
    """Each name with its two values, among the shared settings and those of `methods`.

    An identity that is older than a field has that field's default.
    """
    if first["shared"]["protocol"] != (protocol := second["shared"]["protocol"]):
        return [("protocol", first["shared"]["protocol"], protocol)]
    common = sorted(first.keys() & second.keys() & set(methods))
    defaults = identity_of(DEFAULTS[protocol], ())
    for name in common:
        defaults[name] = _preset_values(name, DEFAULTS[protocol].preset(split_variant(name)[0]))
    found = []
    for group, default in defaults.items():
        a, b = default | first[group], default | second[group]
        found += [(name, a.get(name), b.get(name)) for name in a | b if a.get(name) != b.get(name)]
    return found
