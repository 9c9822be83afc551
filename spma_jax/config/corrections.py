"""Lets a config correct a value, while a workdir that began with the old one goes on with that."""

import dataclasses
import json
import logging
from collections.abc import Collection, Mapping
from typing import Any

from ml_collections import ConfigDict

from spma_jax.config.defaults import defaults
from spma_jax.config.fields import flatten, freeze, leaves, nested
from spma_jax.config.settings import Settings, preset_field
from spma_jax.errors import UsageError

logger = logging.getLogger(__name__)


def correct(config: ConfigDict, path: str, old: Any, new: Any) -> None:
    """Sets the field at a dotted path to `new`, and records that it once was `old`."""
    config.update(nested({path: new, f"corrected.{path}": (old, new)}))


def as_begun(given: Settings, record: Mapping[str, Any] | None, flags: Collection[str]) -> Settings:
    """Undoes the corrections that a workdir predates, given its config.json.

    A field that the user has changed is left alone, and so is the preset of a method that the
    workdir has not met.
    """
    now, kept = flatten(given), {}
    stored = leaves(dataclasses.asdict(defaults(given.protocol)))
    stored |= leaves(record["config"]) if record else {}
    met = tuple(f"presets.{preset_field(name)}." for name in record["identity"]) if record else ()
    for path, pair in leaves(given.corrected).items():
        if path not in now or not isinstance(pair, tuple | list) or len(pair) != 2:
            raise UsageError(f"corrected.{path} must be the old and the new value of a field")
        applies = record and (path.startswith(met) or not path.startswith("presets."))
        if applies and path not in flags and _equal(pair, [stored.get(path), now[path][0]]):
            logger.info(f"{path} stays {pair[0]}, as this workdir began. A new one has {pair[1]}.")
            kept[path] = pair[0]
    return dataclasses.replace(freeze(given, nested(kept)), corrected={})


def _equal(first: Any, second: Any) -> bool:
    return json.loads(json.dumps(first)) == json.loads(json.dumps(second))
