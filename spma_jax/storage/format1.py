"""Reads the settings that a workdir or a model has stored, in any format.

format1.json gives each field the value that it had wherever format 1 does not state it. Its
values never change, and so the live defaults are free to.
"""

import dataclasses
import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from spma_jax.model.defaults import defaults
from spma_jax.settings.fields import freeze, leaves, nested
from spma_jax.settings.identity import Identity, is_shared, method_identity
from spma_jax.settings.run import Settings, preset_field

# These said where a config's values came from, which is of no use to what was made with them.
_PROVENANCE = ("base", "corrected")


def stored_settings(config: Mapping[str, Any]) -> Settings:
    """Returns the settings of a stored config."""
    return freeze(defaults(config["protocol"]), complete_config(config))


def complete_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a stored config with every field that its format left unsaid."""
    stated = {name: value for name, value in config.items() if name not in _PROVENANCE}
    return _merged(format1_values(config["protocol"]), stated)


def complete_identity(identity: Identity, protocol: str) -> Identity:
    """Returns a workdir's identity with every field that its format left unsaid."""
    unsaid, complete = format1_values(protocol), {}
    for group, stated in identity.items():
        if group == "shared":
            implied = {path: value for path, value in leaves(unsaid).items() if is_shared(path)}
        else:
            implied = method_identity(group, unsaid["presets"].get(preset_field(group), {}), {})
        complete[group] = implied | stated
    return complete


@functools.cache
def format1_values(protocol: str) -> Mapping[str, Any]:
    """Returns the frozen table's values of today's fields, nested as a config is."""
    table = json.loads(Path(__file__).with_name("format1.json").read_bytes())[protocol]
    known = leaves(dataclasses.asdict(defaults(protocol)))
    return nested({path: value for path, value in leaves(table).items() if path in known})


def _merged(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(below) | dict(above)
    for name, section in below.items():
        if isinstance(section, Mapping):
            merged[name] = _merged(section, above.get(name, {}))
    return merged
