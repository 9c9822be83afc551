"""An experiment's identity: the settings and data that two launches must share to be the same."""

import json
from collections.abc import Iterable

from spma_jax.settings.fields import Role, Values, fields_by_path, value_at
from spma_jax.settings.run import Settings, as_identifier, split_variant

# Settings by their dotted name, in groups: those that all methods share, and each one's own.
Identity = dict[str, Values]
_CONTENT = "the content of "
MODEL_KEY = "the model"  # for the checksum of the model that an update starts from


def shared_identity(settings: Settings) -> Values:
    """Returns the settings that alter every method's results, as JSON."""
    values = {
        path: value_at(settings, path)
        for path, field in fields_by_path(type(settings)).items()
        if not field.roles & (Role.LAUNCH | Role.PATH)
    }
    return json.loads(json.dumps(values))


def method_identity(name: str, preset: Values, changes: Values) -> Values:
    """Returns a method's own settings, and the shared ones that it changes, as JSON."""
    values = {f"presets.{as_identifier(name)}.{field}": value for field, value in preset.items()}
    return json.loads(json.dumps(values | {f"{name}: {path}": v for path, v in changes.items()}))


def config_values(identity: Identity, name: str, preset: str = "") -> Values:
    """Returns what an identity holds for one method, by the paths in a config with that preset."""
    values, preset = {}, preset or as_identifier(split_variant(name)[0])
    for key, value in identity.get(name, {}).items():
        if key.startswith("presets."):
            values[f"presets.{preset}.{key.rpartition('.')[2]}"] = value
        elif key.startswith(f"{name}: "):
            values[key.removeprefix(f"{name}: ")] = value
    return values


def content_key(name: str) -> str:
    """Returns the identity's key for the digest of a field's file, or of a user's own method."""
    return _CONTENT + split_variant(name)[0]


def is_digest(key: str) -> bool:
    """Returns True if the identity has a digest under that key, which tells a reader nothing."""
    return key.startswith(_CONTENT) or key == MODEL_KEY


def differences(
    first: Identity, second: Identity, methods: Iterable[str]
) -> list[tuple[str, object, object]]:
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
