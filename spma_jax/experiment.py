"""Runs a config in a workdir: every seed and method that has no result there yet."""

import contextlib
import dataclasses
import math
import os
from typing import Any

import jax
from ml_collections import ConfigDict

from spma_jax.config.fields import flatten
from spma_jax.config.loading import DEFAULTS, to_settings
from spma_jax.config.settings import Settings, join_variant, split_variant
from spma_jax.errors import DivergedError
from spma_jax.protocols.incremental import IncrementalProtocol
from spma_jax.protocols.shift import ShiftProtocol
from spma_jax.training.interrupts import Interrupts
from spma_jax.training.loop import Trainer
from spma_jax.training.progress import Progress
from spma_jax.training.step import Devices
from spma_jax.training.workdir import Identity, Workdir

_PROTOCOLS: dict[str, Any] = {"shift": ShiftProtocol, "incremental": IncrementalProtocol}

# These change no result. The source's path is replaced by a digest of its content.
_FREE_TO_CHANGE = {
    "seeds",
    "methods",
    "checkpoint_seconds",
    "log_every",
    "diagnostics",
    "data.source",
}


def run(config: ConfigDict, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    """Trains what `workdir` lacks of `config`, and returns the contents of its results.json.

    Raises:
      ValueError: for a mistake in the config, the data or the workdir, before any training.
      FloatingPointError: if a loss stops being finite.
      KeyboardInterrupt: on Ctrl-C or SIGTERM, once a checkpoint is saved.
    """
    settings = to_settings(config)
    devices, interrupts = Devices(jax.local_device_count()), Interrupts()
    folder = Workdir(workdir)
    with interrupts.installed():
        identity = _identity(settings, settings.methods)
        protocol = _PROTOCOLS[settings.protocol](settings, devices)
        identity["shared"]["the content of data.source"] = protocol.fingerprint
        defaults = _identity(DEFAULTS[settings.protocol], settings.methods)
        with folder.locked():
            folder.claim(dataclasses.asdict(settings), identity, defaults)
            _train_missing(settings, protocol, folder, devices, interrupts)
            return folder.results()


def _train_missing(
    settings: Settings, protocol: Any, folder: Workdir, devices: Devices, interrupts: Interrupts
) -> None:
    finished = {
        (run["seed"], join_variant(run["method"], run["variant"]))
        for run in folder.results()["runs"]
    }
    missing = {
        seed: methods
        for seed in settings.seeds
        if (methods := [name for name in settings.methods if (seed, name) not in finished])
    }
    progress = Progress(sum(protocol.steps(seed, methods) for seed, methods in missing.items()))
    trainer = Trainer(
        folder.path, devices, progress, interrupts, settings.checkpoint_seconds, settings.log_every
    )
    with contextlib.closing(progress):
        if finished:
            left = sum(map(len, missing.values()))
            progress.say(f"{folder.path}: {len(finished)} finished, {left or 'nothing'} to train")
        for seed, methods in missing.items():
            for entry in protocol.run(trainer, seed, methods):
                if not all(map(math.isfinite, entry["metrics"].values())):
                    raise DivergedError(f"seed{seed}/{entry['method']} has non-finite metrics")
                method, variant = split_variant(entry.pop("method"))
                head = {"method": method, "variant": variant, "seed": seed}
                folder.add_run({**head, "devices": devices.size, **entry})


def _identity(settings: Settings, methods: tuple[str, ...]) -> Identity:
    """The settings that alter results. A preset binds only once its method is asked for."""
    shared = {
        path: value
        for path, (value, _) in flatten(settings).items()
        if path not in _FREE_TO_CHANGE and not path.startswith("presets.")
    }
    groups: Identity = {"shared": shared}
    for name in methods:
        fields = flatten(settings.preset(name), f"presets.{name}.")
        groups[name] = {path: value for path, (value, _) in fields.items()}
    return groups
