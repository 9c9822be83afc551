"""A workdir: its lock, the identity of the experiment that it holds, and its results."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator, Sequence

from spma_jax.settings.identity import Identity, content_key, differences, is_digest
from spma_jax.settings.run import Sweep, join_variant
from spma_jax.storage.checkpoints import REBUILD
from spma_jax.storage.format1 import complete_config, complete_identity
from spma_jax.storage.records import FORMAT_VERSION, Json, read_json, write_json
from spma_jax.system import files, hosts, locks
from spma_jax.system.environment import describe_environment
from spma_jax.system.errors import DamagedError, UsageError, brief

logger = logging.getLogger(__name__)

_RUN_FIELDS = {"method": str, "variant": str, "seed": int, "metrics": dict}


class Workdir:
    """An experiment's folder. Every host calls its methods, but only the leader touches files."""

    def __init__(self, location: str | os.PathLike[str], flag: str = "--workdir") -> None:
        """`flag` is the command-line option that error messages tell the user to change."""
        self._flag = flag
        self.path = path = files.location(location)
        self._config_path = path / "config.json"
        self._results_path = path / "results.json"

    def of_job(self, sweep: Sweep) -> "Workdir":
        return Workdir(self.path / f"job{sweep.index}") if sweep.jobs > 1 else self

    def with_jobs(self) -> list["Workdir"]:
        """Returns this workdir and its cluster jobs' workdirs, or only theirs if it has no run."""
        has_run = self._has_record()
        found = (job for job in files.children(self.path) if re.match(r"job\d", job.name))
        jobs = [Workdir(job) for job in sorted(found, key=lambda job: (len(job.name), job.name))]
        jobs = [job for job in jobs if job._has_record()]
        return [self, *jobs] if has_run or not jobs else jobs

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other processes out."""
        with contextlib.ExitStack() as stack:
            hosts.from_leader(lambda: self._acquire(stack))
            yield

    def _acquire(self, stack: contextlib.ExitStack) -> None:
        try:
            stack.enter_context(locks.held(self.path / ".lock"))
        except locks.InUseError:
            raise UsageError(
                f"workdir {self.path} is in use by another process. Wait for it to end, or stop it."
            ) from None
        except Exception as error:  # A bucket's client has errors of its own.
            raise UsageError(f"cannot use {self.path} as a workdir: {error}") from error

    def _has_record(self) -> bool:
        try:
            return self._config_path.exists()
        except Exception as error:
            raise UsageError(f"cannot use {self.path} as a workdir: {error}") from error

    def stored_record(self) -> Json | None:
        """Returns config.json, or None if the workdir is new."""
        return hosts.from_leader(lambda: self.record() if self._has_record() else None)

    def claim(self, config: Json, identity: Identity, data: Json) -> None:
        """Records this launch, unless it would mix two experiments.

        Args:
          config: the resolved config, for the record.
          identity: every value that alters this launch's results. A method's values may still
            change while it has no checkpoint or result here.
          data: what a report or a model must know of the data.
        """
        hosts.from_leader(lambda: self._claim(config, identity, data))

    def record(self) -> Json:
        """Reads config.json on this host, without a broadcast to the others."""
        if not self._config_path.exists():
            raise UsageError(
                f"{self.path} is not a workdir: it has no config.json. Give the folder that "
                "`train` got as --workdir."
            )
        record = read_json(self._config_path, keys=("config", "data", "identity", "environments"))
        try:
            config = complete_config(record["config"])
            identity = complete_identity(record["identity"], config["protocol"])
        except (AttributeError, KeyError, TypeError, UsageError) as error:
            raise DamagedError(
                f"cannot read {self._config_path}: it is incomplete. Restore it from a copy, or "
                "start a new workdir."
            ) from error
        return record | {"config": config, "identity": identity}

    def started_methods(self) -> list[str]:
        """Returns the methods that have a checkpoint or a result here."""
        return hosts.from_leader(lambda: sorted(self._started() & self.record()["identity"].keys()))

    def results(self) -> Json:
        return hosts.from_leader(self.read_results)

    def add_run(self, run: Json) -> None:
        """Adds the run, or replaces an earlier one of its method and seed."""

        def write() -> None:
            results = self.read_results()
            runs = {run_key(each): each for each in (*results["runs"], run)}
            self._write_results(list(runs.values()), _without(results.get("failed", []), run))

        hosts.from_leader(write)

    def add_failure(self, failure: Json) -> None:
        """Records a run's `method`, `variant`, `seed` and `reason`, apart from the results."""

        def write() -> None:
            results = self.read_results()
            failed = [*_without(results.get("failed", []), failure), failure]
            self._write_results(results["runs"], failed)

        hosts.from_leader(write)

    def sort_runs(self, order: Sequence[tuple[int, str]]) -> None:
        """Puts the runs and failures of those seeds and methods last, and in that order."""
        places, results = {key: place for place, key in enumerate(order)}, self.read_results()
        runs, failed = (
            sorted(results.get(kind, []), key=lambda run: places.get(run_key(run), -1))
            for kind in ("runs", "failed")
        )
        if (runs, failed) != (results["runs"], results.get("failed", [])):
            self._write_results(runs, failed)

    def _write_results(self, runs: list[Json], failed: list[Json]) -> None:
        write_json(self._results_path, {"runs": runs, "failed": failed})

    def _claim(self, config: Json, identity: Identity, data: Json) -> None:
        stored: Json = {"identity": {}, "environments": []}
        if self._config_path.exists():
            stored = self.record()
            self._require_same(stored["identity"], identity)
            self._set_damaged_results_aside()
        else:
            for name in ("results.json", "checkpoints"):
                if (self.path / name).exists():
                    raise UsageError(
                        f"workdir {self.path} has {name} but no config.json to say what made "
                        f"it. Choose another {self._flag}."
                    )
        environments = stored["environments"]
        if (environment := describe_environment()) not in environments:
            environments.append(environment)
        record = {"config": config, "data": data, "identity": stored["identity"] | identity}
        write_json(self._config_path, record | {"environments": environments})

    def read_results(self) -> Json:
        """Reads results.json on this host, without a broadcast to the others."""
        if not self._results_path.exists():
            return {"format_version": FORMAT_VERSION, "runs": [], "failed": []}
        try:
            results = read_json(self._results_path, keys=("runs",))
            if not (isinstance(results["runs"], list) and all(map(_is_run, results["runs"]))):
                raise DamagedError(f"cannot read {self._results_path}: a run is incomplete")
        except DamagedError as error:
            raise DamagedError(f"{error}. {REBUILD}") from error
        return results

    def _set_damaged_results_aside(self) -> None:
        try:
            self.read_results()
        except DamagedError:
            files.copy(self._results_path, aside := self.path / "results.damaged.json")
            files.remove(self._results_path)
            logger.warning(
                f"results.json was damaged, and is now {aside}. The results of this launch's "
                "methods and seeds are rebuilt from their checkpoints."
            )

    def _started(self) -> set[str]:
        seeds = files.children(self.path / "checkpoints")
        started = {folder.name for seed in seeds for folder in files.children(seed)}
        with contextlib.suppress(DamagedError):
            started |= {run_key(run)[1] for run in self.read_results()["runs"]}
        return started

    def _require_same(self, stored: Identity, identity: Identity) -> None:
        found = differences(stored, identity, self._started())
        if not found:
            return
        changes = [
            f"{name} has changed"
            if is_digest(name)
            else f"{name} was {brief(before)} and is now {brief(now)}"
            for name, before, now in found
        ]
        advice = f"Undo the change, or choose another {self._flag}."
        if [name for name, *_ in found] == [content_key("data.source")]:
            advice += " To add examples to what it learned, `export` its model and `update` that."
        raise UsageError(
            f"workdir {self.path} holds another experiment: {'; '.join(changes)}. {advice}"
        )


def run_key(run: Json) -> tuple[int, str]:
    return run["seed"], join_variant(run["method"], run["variant"])


def _without(runs: list[Json], run: Json) -> list[Json]:
    return [each for each in runs if run_key(each) != run_key(run)]


def _is_run(run: object) -> bool:
    return (
        isinstance(run, dict)
        and all(isinstance(run.get(name), kind) for name, kind in _RUN_FIELDS.items())
        and all(isinstance(value, int | float) for value in run["metrics"].values())
    )
