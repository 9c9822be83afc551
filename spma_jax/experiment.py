"""Runs a config in a workdir: every seed and method that has no result there yet."""

import dataclasses
import math
import os
from typing import Any

from ml_collections import ConfigDict

from spma_jax.config.identity import Identity, content_key, identity_of
from spma_jax.config.loading import to_settings
from spma_jax.config.settings import Settings, join_variant, split_variant
from spma_jax.config.sweeps import report_idle_axes, rows_of, share_of_job
from spma_jax.errors import DivergedError, UsageError
from spma_jax.methods.own import OwnMethod, load_own_methods
from spma_jax.models.factory import factory_digest
from spma_jax.models.pretrained import load_pretrained
from spma_jax.protocols.incremental import IncrementalProtocol
from spma_jax.protocols.shift import ShiftProtocol
from spma_jax.report.pool import pool
from spma_jax.training import hosts
from spma_jax.training.launch import Launch, launched
from spma_jax.training.precision import fastest_safe_precision
from spma_jax.training.workdir import Workdir

_PROTOCOLS: dict[str, Any] = {"shift": ShiftProtocol, "incremental": IncrementalProtocol}


def run(config: ConfigDict, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    """Trains what `workdir` lacks of `config`, and returns the contents of its results.json.

    One of several `sweep.jobs` trains its share alone, in a subfolder.

    Raises:
      ValueError: for a mistake in the config, the data or the workdir, before any training.
      FloatingPointError: if a loss stops being finite. A sweep first finishes its other rows.
      KeyboardInterrupt: on Ctrl-C or SIGTERM, once a checkpoint is saved.
      MemoryError: with advice, if the host or a device runs out of memory.
    """
    with launched() as launch:
        settings = hosts.on_all(lambda: to_settings(config))
        folder = hosts.on_all(lambda: Workdir(workdir).of_job(settings.sweep))
        settings, weights, digests = hosts.on_all(lambda: _with_backbone(settings))
        settings, own = hosts.on_all(lambda: _with_every_row(settings))
        settings = _with_precision(settings, folder)
        share = hosts.on_all(lambda: share_of_job(settings))
        identity = hosts.on_all(lambda: identity_of(settings, settings.methods))
        build = _PROTOCOLS[settings.protocol]
        protocol = hosts.on_all(lambda: build(settings, launch.devices, weights, own))
        if len(protocol.input_shape) == 1:  # Feature rows get the MLP, whatever the backbone.
            settings = dataclasses.replace(settings, precision="float32")
            identity["shared"]["precision"] = settings.precision
        for name, method in own.items():
            identity[name][content_key(name)] = method.digest
        for field, digest in (protocol.digests | digests).items():
            identity["shared"][content_key(field)] = digest
        data = {"class_names": protocol.class_names, "input_shape": protocol.input_shape}
        _require_equal_hosts(settings, identity)
        with folder.locked():
            folder.claim(dataclasses.asdict(settings), identity, data)
            diverged = _train_missing(settings, share, protocol, folder, launch)
            if (results := folder.results())["runs"]:
                hosts.from_leader(lambda: _write_report(folder))
            if diverged:
                raise DivergedError(f"the sweep has finished, but for {'; '.join(diverged)}")
            return results


def _with_backbone(settings: Settings) -> tuple[Settings, Any, dict[str, str]]:
    """The settings as the backbone needs them, any pretrained weights, and the files' digests."""
    model = settings.model
    if model.factory and model.pretrained:
        raise UsageError("set only one of model.factory and model.pretrained")
    if model.factory:
        return settings, None, {"model.factory": factory_digest(model.factory)}
    if model.pretrained:
        found = load_pretrained(model.pretrained)
        return found.adjusted(settings), found.variables, {"model.pretrained": found.digest}
    return settings, None, {}


def _with_every_row(settings: Settings) -> tuple[Settings, dict[str, OwnMethod]]:
    """`methods` as results name them, with the sweep's variants; and the users' own among them."""
    report_idle_axes(settings)
    names, own = load_own_methods(settings.methods)
    parents = {row: name for name in names for row in rows_of(settings, name)}
    own = {row: own[name] for row, name in parents.items() if name in own}
    return dataclasses.replace(settings, methods=tuple(parents)), own


def _write_report(folder: Workdir) -> None:
    from spma_jax.report.page import write_report  # Matplotlib is slow to load.

    write_report(pool([folder.path]), folder.path, with_files=False)


def _with_precision(settings: Settings, folder: Workdir) -> Settings:
    """Resolves `auto`. A resumed run keeps its precision, whatever the hardware."""
    stored = folder.stored_precision()
    if settings.model.backbone == "mlp" or settings.model.factory:  # no convolution of ours
        return dataclasses.replace(settings, precision="float32")
    if settings.precision == "auto":
        return dataclasses.replace(settings, precision=stored or fastest_safe_precision())
    return settings


def _require_equal_hosts(settings: Settings, identity: Identity) -> None:
    values = {name: repr(value) for group in identity.values() for name, value in group.items()}
    for name in ("seeds", "methods", "sweep", "steps_per_dispatch"):
        values[name] = repr(getattr(settings, name))
    values["data.stream_above_gb"] = repr(settings.data.stream_above_gb)
    leaders = hosts.from_leader(lambda: values)

    def compare() -> None:
        if differing := [name for name in values if values[name] != leaders.get(name)]:
            raise UsageError(f"{differing[-1]} differs from that of process 0")

    hosts.on_all(compare)


def _train_missing(
    settings: Settings, share: dict[int, list[str]], protocol: Any, folder: Workdir, launch: Launch
) -> list[str]:
    """Returns the rows of a sweep that diverged. Outside a sweep, the first ends the launch."""
    finished = {
        (run["seed"], join_variant(run["method"], run["variant"]))
        for run in folder.results()["runs"]
    }
    missing = {
        seed: methods
        for seed, names in share.items()
        if (methods := [name for name in names if (seed, name) not in finished])
    }
    steps = sum(protocol.steps(seed, methods) for seed, methods in missing.items())
    with launch.trainer(folder, settings, steps) as trainer:
        if finished:
            left = sum(map(len, missing.values()))
            trainer.progress.say(
                f"{folder.path}: {len(finished)} finished, {left or 'nothing'} to train"
            )
        setup = {"devices": launch.devices.size, "precision": settings.precision}
        diverged = []
        for seed, methods in missing.items():
            while methods:
                try:
                    for entry in protocol.run(trainer, seed, tuple(methods)):
                        _add_run(folder, seed, setup, entry)
                        methods.pop(0)
                except DivergedError as error:
                    if not (settings.sweep.grid or settings.sweep.variants):
                        raise
                    diverged.append(f"{methods.pop(0)} ({error})")
    return diverged


def _add_run(folder: Workdir, seed: int, setup: dict[str, Any], entry: dict[str, Any]) -> None:
    if not all(map(math.isfinite, entry["metrics"].values())):
        raise DivergedError(f"seed{seed}/{entry['method']} has non-finite metrics")
    method, variant = split_variant(entry.pop("method"))
    folder.add_run({"method": method, "variant": variant, "seed": seed} | setup | entry)
