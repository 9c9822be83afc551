"""Runs a config in a workdir: every seed and method that has no result there yet."""

import dataclasses
import logging
import math
import os
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from spma_jax.data.overview import understood
from spma_jax.experiment.config.choices import Choices, resumed
from spma_jax.experiment.config.loading import to_settings
from spma_jax.experiment.listeners import Callback, listening, require_wandb
from spma_jax.experiment.plan import Plan, make_plan
from spma_jax.experiment.pool import pool, ranked_metric, scored_on
from spma_jax.experiment.report.saving import require_page_writable
from spma_jax.model.launch import Launch, launched
from spma_jax.networks.backbones import viewed_shape
from spma_jax.networks.factory import probe, require_same_probe
from spma_jax.protocols import PROTOCOLS
from spma_jax.settings.run import split_variant
from spma_jax.storage import checkpoints
from spma_jax.storage.workdir import Workdir, run_key
from spma_jax.system import hosts
from spma_jax.system.errors import DivergedError, UsageError
from spma_jax.training.extraction import frozen_learner
from spma_jax.unread import refuse_unread_in_run

logger = logging.getLogger(__name__)


def run(
    config: ConfigDict, workdir: str | os.PathLike[str], *, callback: Callback | None = None
) -> dict[str, Any]:
    """Trains what `workdir` lacks of `config`, and returns the contents of its results.json.

    One of several `sweep.jobs` trains its share alone, in a subfolder. Progress goes to the
    logger "spma_jax", and shows after `logging.basicConfig(level="INFO")`.

    `callback` gets a dict for each logged step, with the `kind` "step", its `phase`, `step` and
    `metrics`, and one for each finished run, with the `kind` "run", its `method`, `seed`
    and `metrics`.

    Raises:
      ValueError: for a mistake in the config, the data or the workdir, before any training.
      FloatingPointError: if a run diverges or predicts one class, once the others have finished.
        The variants of a sweep may fail without it. results.json lists all under "failed".
      KeyboardInterrupt: on Ctrl-C or SIGTERM, once a checkpoint is saved.
      MemoryError: with advice, if the host or a device runs out of memory.
    """
    outcome = launch_run(config, workdir, hosts.on_all(lambda: Choices.of(config)), callback)
    outcome.raise_if_failed()
    return outcome.results


class Outcome(NamedTuple):
    results: dict[str, Any]  # the contents of results.json
    failures: list[str]  # why each run failed that was expected to succeed

    def raise_if_failed(self) -> None:
        if self.failures:
            raise DivergedError("\n".join(self.failures))


def launch_run(
    config: ConfigDict,
    workdir: str | os.PathLike[str],
    choices: Choices,
    callback: Callback | None = None,
) -> Outcome:
    """Does the work of `run`, given what the user has set of the config."""
    with launched() as launch:
        given = hosts.on_all(lambda: to_settings(config))
        hosts.on_all(lambda: require_wandb(given))
        folder = hosts.on_all(lambda: Workdir(workdir).of_job(given.sweep))
        protocol, record = PROTOCOLS[given.protocol], folder.stored_record()
        if record:
            started = folder.started_methods()
            given = hosts.on_all(lambda: resumed(given, choices, record, started))
        stored = record["identity"].get("shared", {}) if record else None
        plan = hosts.on_all(lambda: make_plan(given, protocol.read_data, stored))
        experiment = hosts.on_all(lambda: protocol.experiment(plan, launch.devices))
        hosts.on_all(lambda: refuse_unread_in_run(plan, given, choices, record))
        probed = hosts.on_all(lambda: _probed(plan, record))
        _require_equal_hosts(plan)
        with folder.locked():
            hosts.from_leader(lambda: require_page_writable(folder.path))
            found = experiment.describe()
            data = {"class_names": plan.data.class_names, "input_shape": plan.data.input_shape}
            folder.claim(dataclasses.asdict(plan.settings), plan.identity, data | found | probed)
            if hosts.is_leader():
                logger.info(understood(plan.data, found=found))
            with listening(plan.settings, folder.path, callback) as tell:
                failures = _train_missing(plan, experiment, folder, launch, tell)
            if hosts.is_leader():
                logger.info(scored_on(found))
            results = folder.results()
            if results["runs"]:
                hosts.from_leader(lambda: _write_report(folder))
            return Outcome(results, _unexpected(failures, plan, results))


def _probed(plan: Plan, record: dict[str, Any] | None) -> dict[str, Any]:
    """What a user's backbone computes, which must be what it did when the workdir was made."""
    model, data = plan.settings.model, plan.settings.data
    if not model.factory:
        return {}
    now = probe(model, viewed_shape(data, plan.data.input_shape))
    stored = record["data"].get("probe", now) if record else now
    require_same_probe(model.factory, stored, now)
    return {"probe": stored}


def _write_report(folder: Workdir) -> None:
    from spma_jax.experiment.report.page import write_report  # Matplotlib is slow to load.

    write_report(pool([folder.path]), folder.path, with_files=False)


def _require_equal_hosts(plan: Plan) -> None:
    values = {name: repr(v) for group in plan.identity.values() for name, v in group.items()}
    for name in ("seeds", "methods", "sweep", "steps_per_dispatch"):
        values[name] = repr(getattr(plan.settings, name))
    values["data.stream_above_gb"] = repr(plan.settings.data.stream_above_gb)
    leaders = hosts.from_leader(lambda: values)

    def compare() -> None:
        if differing := [name for name in values if values[name] != leaders.get(name)]:
            raise UsageError(f"{differing[-1]} differs from that of process 0")

    hosts.on_all(compare)


def _missing(plan: Plan, experiment: Any, folder: Workdir) -> dict[int, list[str]]:
    """The methods to train, by seed. With all finished, they are those whose model is lost."""
    finished = {run_key(run): run for run in folder.results()["runs"]}
    runs = [(seed, name) for seed, names in plan.runs.items() for name in names]
    wanted = [run for run in runs if run not in finished]
    # A workdir with no checkpoints at all was cleared on purpose.
    if not checkpoints.exists(folder.path / "checkpoints"):
        for run in finished.values() if wanted else ():
            folder.add_run(run | {"cleared": True})
    elif not wanted:
        kept = (run for run in runs if not finished[run].get("cleared"))
        wanted = [run for run in kept if not experiment.has_models(folder.path, *run)]
        for seed, name in wanted * hosts.is_leader():
            logger.warning(f"seed {seed}, {name}: its model is damaged or missing, and is rebuilt")
    missing: dict[int, list[str]] = {}
    for seed, name in wanted:
        missing.setdefault(seed, []).append(name)
    return missing


def _train_missing(
    plan: Plan, experiment: Any, folder: Workdir, launch: Launch, tell: Callback
) -> list[tuple[str, str]]:
    """Trains the runs that have no result. Returns the method and the reason of each failure."""
    settings, missing = plan.settings, _missing(plan, experiment, folder)
    steps = sum(experiment.steps(seed, methods) for seed, methods in missing.items())
    finished, left = len(folder.results()["runs"]), sum(map(len, missing.values()))
    if hosts.is_leader():
        work = f"{left:,} to train, in {steps:,} steps" if left else "nothing to train"
        logger.info(f"Runs in {folder.path}: {finished} finished, {work}")
    if plan.frozen is not None and (left or checkpoints.exists(folder.path / "checkpoints")):
        checkpoints.save_frozen(folder.path, frozen_learner(plan.frozen))
    to_train = (plan.methods[name] for methods in missing.values() for name in methods)
    if any(method.settings.stores_features for method in to_train):
        experiment.compute_features()  # Now, so that it stays out of the estimate of a step's time.
    setup, failures = {"devices": launch.devices.size, "precision": settings.precision}, []
    with launch.trainer(folder, settings, steps, tell) as trainer:
        for seed, methods in missing.items():
            while methods:
                try:
                    for entry in experiment.run(trainer, seed, tuple(methods)):
                        _add_run(folder, seed, methods[0], setup | entry)
                        name, metrics = methods.pop(0), entry["metrics"]
                        trainer.progress.say(f"seed {seed}, {name}: {_headline(entry)}")
                        tell(dict(kind="run", method=name, seed=seed, metrics=metrics))
                except DivergedError as error:
                    name = methods.pop(0)
                    folder.add_failure(_naming(seed, name) | {"reason": str(error)})
                    failures.append((name, str(error)))
                    trainer.progress.say(f"seed {seed}, {name}: failed. {error}")
    return failures


def _unexpected(failures: list[tuple[str, str]], plan: Plan, results: dict[str, Any]) -> list[str]:
    """Returns the reasons of the failures, but for the variants that a sweep meant to try."""
    sweep = plan.settings.sweep
    # One of several jobs may well have drawn only such variants.
    is_exploring = (sweep.grid or sweep.variants) and (results["runs"] or sweep.jobs > 1)
    reasons = (reason for name, reason in failures if not (is_exploring and "@" in name))
    return list(dict.fromkeys(reasons))  # Methods that share a first phase fail with it.


def _headline(entry: dict[str, Any]) -> str:
    """The table comes only after the last run, which can be hours away."""
    metric = ranked_metric([entry])
    line = f"finished, with {metric} {entry['metrics'][metric]:.3f}"
    if held_out := entry.get("held_out_examples"):
        line += f"; learned {entry['learned_examples']:,} examples and held out {held_out:,}"
    return line


def _add_run(folder: Workdir, seed: int, name: str, entry: dict[str, Any]) -> None:
    if not all(map(math.isfinite, entry["metrics"].values())):
        raise DivergedError(f"seed {seed}, {name} has non-finite metrics")
    folder.add_run(_naming(seed, name) | entry)


def _naming(seed: int, name: str) -> dict[str, Any]:
    method, variant = split_variant(name)
    return {"method": method, "variant": variant, "seed": seed}
