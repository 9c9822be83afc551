"""Reads the settings that a workdir or a model has stored, in any format.

format1.json gives each field the value that it had wherever format 1 does not state it. Its
values never change, and so the live defaults are free to.
"""

import functools
import json
from pathlib import Path

from spma_jax.settings import PROTOCOLS
from spma_jax.settings.fields import Values, changed, merged
from spma_jax.settings.identity import Identity, method_identity, shared_identity
from spma_jax.settings.run import Settings

# These said where a config's values came from, which is of no use to what was made with them.
_PROVENANCE = ("base", "corrected")


def stored_settings(config: Values) -> Settings:
    """Returns the settings of a stored config."""
    return changed(PROTOCOLS[config["protocol"]], complete_config(config))


def complete_config(config: Values) -> Values:
    """Returns a stored config with every field that its format left unsaid."""
    stated = {name: value for name, value in config.items() if name not in _PROVENANCE}
    return merged(format1_values(config["protocol"]), stated)


def complete_identity(identity: Identity, protocol: str) -> Identity:
    """Returns a workdir's identity with every field that its format left unsaid."""
    unsaid, complete = stored_settings({"protocol": protocol}), {}
    for group, stated in identity.items():
        if group == "shared":
            implied = shared_identity(unsaid)
        else:
            implied = method_identity(group, unsaid.presets[unsaid.preset_name(group)], {})
        complete[group] = implied | stated
    return complete


@functools.cache
def format1_values(protocol: str) -> Values:
    """Returns the frozen table's values, nested as a config is."""
    return json.loads(Path(__file__).with_name("format1.json").read_bytes())[protocol]
