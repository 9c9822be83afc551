"""Runs a config in a workdir: every seed and method that has no result there yet."""

import dataclasses
import itertools
import logging
import os
from contextlib import ExitStack
from typing import NamedTuple

from ml_collections import ConfigDict

from spma_jax.data.overview import understood
from spma_jax.experiment import shared_networks
from spma_jax.experiment.choices import Choices
from spma_jax.experiment.config.loading import Objects, to_settings
from spma_jax.experiment.experiment import PROTOCOLS, Experiment
from spma_jax.experiment.listeners import listening, require_wandb
from spma_jax.experiment.plan import Plan, make_plan
from spma_jax.experiment.pool import pool, ranked_metric, scored_on
from spma_jax.experiment.report.saving import require_page_writable
from spma_jax.experiment.workers import Workers
from spma_jax.model.learning.recording import Callback, Launch, launched
from spma_jax.networks.frozen import KEY
from spma_jax.settings.run import split_variant
from spma_jax.storage import checkpoints
from spma_jax.storage.records import Json
from spma_jax.storage.workdir import Workdir, run_key
from spma_jax.system import hosts
from spma_jax.system.errors import DivergedError, UsageError

logger = logging.getLogger(__name__)


def run(
    config: ConfigDict, workdir: str | os.PathLike[str], *, callback: Callback | None = None
) -> Json:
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
    results: Json  # the contents of results.json
    failures: list[str]  # why each run failed that was expected to succeed

    def raise_if_failed(self) -> None:
        if self.failures:
            raise DivergedError("\n".join(self.failures))


def launch_run(
    config: ConfigDict,
    workdir: str | os.PathLike[str],
    choices: Choices,
    callback: Callback | None = None,
    workers: Workers | None = None,
) -> Outcome:
    """Does the work of `run`, given what the user has set of the config."""
    with launched() as launch:
        if workers:
            launch = dataclasses.replace(launch, devices=workers.devices_of_each())
        given = hosts.on_all(lambda: to_settings(config))
        hosts.on_all(lambda: require_wandb(given))
        folder = hosts.on_all(lambda: Workdir(workdir).of_job(given.sweep))
        protocol, record = PROTOCOLS[given.protocol], folder.stored_record()
        if record:
            started = folder.started_methods()
            given = hosts.on_all(lambda: choices.resumed(given, record, started))
        stored = record["identity"] if record else None
        plan = hosts.on_all(
            lambda: make_plan(given, Objects.of(config), protocol.read_data, stored)
        )
        experiment = hosts.on_all(lambda: Experiment(plan, folder.path, launch.devices))
        hosts.on_all(lambda: choices.refuse_unread(plan, given, record))
        probed = hosts.on_all(lambda: _probed(plan, record))
        _require_equal_hosts(plan)
        with folder.locked():
            hosts.from_leader(lambda: require_page_writable(folder.path))
            found = experiment.protocol.describe(list(experiment.learners.values()))
            data = {"class_names": plan.data.class_names, "input_shape": plan.data.input_shape}
            folder.claim(dataclasses.asdict(plan.settings), plan.identity, data | found | probed)
            if hosts.is_leader():
                logger.info(understood(plan.data, found=found))
            with listening(plan.settings, folder.path, callback) as tell:
                failures = _train_missing(experiment, folder, launch, tell, workers)
            if hosts.is_leader():
                logger.info(scored_on(found))
            results = folder.results()
            if results["runs"]:
                hosts.from_leader(lambda: _write_report(folder))
            return Outcome(results, _unexpected(failures, plan, results))


def _probed(plan: Plan, record: Json | None) -> Json:
    """Returns what a user's backbone computes, which must be what it did for the workdir."""
    if not (own := plan.backbone.own):
        return {}
    if stored := record and record["data"].get("probe"):
        own.require_probe(stored)
    return {"probe": stored or own.probe()}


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
            raise UsageError(
                f"{differing[-1]} differs from that of process 0. Run the same command, release "
                "and data on every host."
            )

    hosts.on_all(compare)


def _missing(plan: Plan, experiment: Experiment, folder: Workdir) -> dict[int, list[str]]:
    """Returns the methods to train, by seed: the unfinished, or else those whose model is lost."""
    finished = {run_key(run): run for run in folder.results()["runs"]}
    runs = [(seed, name) for seed, names in plan.runs.items() for name in names]
    wanted = [run for run in runs if run not in finished]
    # A workdir with no checkpoints at all was cleared on purpose.
    if not checkpoints.exists(folder.path / "checkpoints"):
        for run in finished.values() if wanted else ():
            folder.add_run(run | {"cleared": True})
    elif not wanted:
        kept = (run for run in runs if not finished[run].get("cleared"))
        wanted = [
            (seed, name)
            for seed, name in kept
            if not next(experiment.runs(seed, [name], to_count=True)).has_models()
        ]
        for seed, name in wanted if hosts.is_leader() else ():
            logger.warning(f"seed {seed}, {name}: its model is damaged or missing, and is rebuilt")
    missing: dict[int, list[str]] = {}
    for seed, name in wanted:
        missing.setdefault(seed, []).append(name)
    return missing


def _train_missing(
    experiment: Experiment, folder: Workdir, launch: Launch, tell: Callback, workers: Workers | None
) -> list[tuple[str, str]]:
    """Trains the runs that have no result. Returns the method and the reason of each failure."""
    plan = experiment.plan
    settings, missing = plan.settings, _missing(plan, experiment, folder)
    steps = sum(experiment.steps(seed, methods) for seed, methods in missing.items())
    finished, left = len(folder.results()["runs"]), sum(map(len, missing.values()))
    if hosts.is_leader():
        work = f"{left:,} to train, in {steps:,} steps" if left else "nothing to train"
        logger.info(f"Runs in {folder.path}: {finished} finished, {work}")
    if (frozen := plan.backbone.frozen) is not None and (
        left or checkpoints.exists(folder.path / "checkpoints")
    ):
        checkpoints.save_frozen(folder.path, {"batch_stats": {"backbone": {KEY: frozen}}})
    for seed, methods in missing.items():
        # This computes any stored features now, outside the estimate of a step's time.
        next(
            experiment.runs(seed, [m for m in methods if plan.recipes[m].settings.stores_features]),
            None,
        )
    unended = {seed: set(methods) for seed, methods in missing.items()}
    setup, failures = {"devices": launch.devices.size, "precision": settings.precision}, []
    with launch.trainer(folder.path, settings, steps, tell) as trainer, ExitStack() as stack:
        if workers:
            planned = [(seed, name) for seed, names in plan.runs.items() for name in names]
            stack.callback(folder.sort_runs, planned)
            ended = stack.enter_context(
                workers.learning(experiment, missing, trainer.progress, tell)
            )
        else:
            seeds = (
                experiment.learn(trainer, launch.interrupts, *each) for each in missing.items()
            )
            ended = itertools.chain.from_iterable(seeds)
        for seed, name, entry, failure in ended:
            if failure:
                folder.add_failure(_naming(seed, name) | {"reason": failure})
                failures.append((name, failure))
                trainer.progress.say(f"seed {seed}, {name}: failed. {failure}")
            else:
                folder.add_run(_naming(seed, name) | setup | entry)
                trainer.progress.say(f"seed {seed}, {name}: {_headline(entry)}")
                tell(dict(kind="run", method=name, seed=seed, metrics=entry["metrics"]))
            unended[seed].remove(name)
            if not unended[seed]:
                checkpoints.delete(shared_networks.folder(folder.path, seed))
    return failures


def _unexpected(failures: list[tuple[str, str]], plan: Plan, results: Json) -> list[str]:
    """Returns the reasons of the failures, but for the variants that a sweep meant to try."""
    sweep = plan.settings.sweep
    # One of several jobs may well have drawn only such variants.
    is_exploring = (sweep.grid or sweep.variants) and (results["runs"] or sweep.jobs > 1)
    reasons = (reason for name, reason in failures if not (is_exploring and "@" in name))
    return list(dict.fromkeys(reasons))  # Methods that share a first phase fail with it.


def _headline(entry: Json) -> str:
    """Returns a line on a finished run, since the table may be hours away."""
    metric = ranked_metric([entry])
    line = f"finished, with {metric} {entry['metrics'][metric]:.3f}"
    if held_out := entry.get("held_out_examples"):
        line += f"; learned {entry['learned_examples']:,} examples and held out {held_out:,}"
    return line


def _naming(seed: int, name: str) -> Json:
    method, variant = split_variant(name)
    return {"method": method, "variant": variant, "seed": seed}
