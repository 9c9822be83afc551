"""Each protocol's default settings, with a preset for every method in its registry."""

import dataclasses
import functools
import importlib
from typing import Any

from spma_jax.settings.fields import Section, field_types, flatten
from spma_jax.settings.incremental import IncrementalSettings
from spma_jax.settings.run import OWN, MethodSettings, ModelSettings, Settings, preset_field
from spma_jax.settings.shift import ShiftSettings
from spma_jax.system.errors import UsageError, unknown

_WITHOUT_PRESETS = {
    "shift": ShiftSettings("shift", ("plain_ft", "anchor_ce", "er", "spma_og"), (7,), epochs=5),
    "incremental": IncrementalSettings(
        "incremental",
        ("gatf", "gatf_released", "adagauss", "finetune"),
        seeds=(1,),
        epochs=200,
        model=ModelSettings(feature_dim=64),
    ),
}


def registry(protocol: str) -> Any:
    """The package with the protocol's `METHODS`, and the `OWN_PRESET` that any `Method` has."""
    if protocol not in _WITHOUT_PRESETS:
        raise unknown("`protocol`", protocol, _WITHOUT_PRESETS)
    # By name, so that a method's settings can stand in its own file, above this layer.
    return importlib.import_module(f"spma_jax.{protocol}.methods")


@functools.cache
def defaults(protocol: str) -> Settings:
    methods, common = registry(protocol).METHODS, registry(protocol).OWN_PRESET
    presets: dict[str, Any] = {
        preset_field(name): entry if isinstance(entry, MethodSettings) else joined(entry, common)
        for name, entry in methods.items()
    }
    # A dict, since only a user's file knows which further fields there are.
    presets[OWN] = dataclasses.asdict(common)
    types = {name: dict[str, Any] if name == OWN else type(p) for name, p in presets.items()}
    section = type("Presets", (Section,), {"__annotations__": types})
    return dataclasses.replace(_WITHOUT_PRESETS[protocol], presets=section(**presets))


def joined(method: Any, common: MethodSettings) -> MethodSettings:
    """The default settings of a `Method`: its own, beside those that the protocol adds."""
    own, base = method.Settings, type(common)
    if not (isinstance(own, type) and issubclass(own, MethodSettings)) or own is MethodSettings:
        return common
    if issubclass(own, base):
        return own()
    reserved = set(dir(common)) - set(dir(MethodSettings))
    if taken := (field_types(own()).keys() & reserved) | (vars(common).keys() & set(dir(own))):
        raise UsageError(f"the protocol has a setting {min(taken)!r} itself. Rename yours.")
    return type("Settings", (own, base), {})(**vars(common))


def field_type(protocol: str, path: str) -> Any:
    """The type of the field at a dotted path. A field of a user's own method is checked later."""
    if path.startswith(own := f"presets.{OWN}."):
        return field_types(registry(protocol).OWN_PRESET).get(path.removeprefix(own), Any)
    known = flatten(defaults(protocol))
    if path not in known or dict[str, Any] == known[path][1]:
        raise unknown("config field", path, known.keys() - {path})
    return known[path][1]
