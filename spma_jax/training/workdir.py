"""A workdir: its lock, the identity of the experiment that it holds, and its results."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from spma_jax.config.identity import Identity, differences
from spma_jax.config.settings import Sweep, join_variant
from spma_jax.errors import UsageError
from spma_jax.training import hosts
from spma_jax.training.environment import describe_environment
from spma_jax.training.storage import FORMAT_VERSION, read_json, write_json


class Workdir:
    """An experiment's folder. Every host calls its methods, but only the leader touches files."""

    def __init__(self, location: str | os.PathLike[str], flag: str = "--workdir") -> None:
        """`flag` is the command-line option that error messages tell the user to change."""
        self._flag = flag
        if "://" in str(location):
            raise UsageError(f"workdir {location} must be a local or mounted folder")
        self.path = path = Path(os.path.expanduser(location))
        # Orbax reads its path as a pattern, and would silently save what it cannot restore.
        if set(path.absolute().as_posix()) & set("[\\"):
            raise UsageError(f"the path of workdir {path.absolute()} must hold no [ or backslash")
        self._config_path = path / "config.json"
        self._results_path = path / "results.json"

    def of_job(self, sweep: Sweep) -> "Workdir":
        return Workdir(self.path / f"job{sweep.index}") if sweep.jobs > 1 else self

    def with_jobs(self) -> list["Workdir"]:
        """Returns this workdir and its cluster jobs' workdirs, or only theirs if it has no run."""
        found = self.path.glob("job[0-9]*/config.json")
        jobs = sorted((path.parent for path in found), key=lambda job: (len(job.name), job.name))
        return [*[self] * (self._config_path.exists() or not jobs), *map(Workdir, jobs)]

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other processes out. The system frees the lock even if this one is killed."""
        lock = filelock.FileLock(self.path / ".lock")
        hosts.from_leader(lambda: self._acquire(lock))
        try:
            yield
        finally:
            lock.release()

    def _acquire(self, lock: filelock.BaseFileLock) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise UsageError(f"workdir {self.path} is in use by another process") from None
        except OSError as error:
            raise UsageError(f"cannot use {self.path} as a workdir: {error}") from error

    def stored_precision(self) -> str | None:
        """Returns the precision that this workdir's experiment uses, or None if there is none."""

        def read() -> str | None:
            if not os.path.exists(self._config_path):
                return None
            return self.record()["identity"].get("shared", {}).get("precision")

        return hosts.from_leader(read)

    def claim(self, config: dict[str, Any], identity: Identity, data: dict[str, Any]) -> None:
        """Records this launch, unless it would mix two experiments.

        Args:
          config: the resolved config, for the record.
          identity: every value that alters this launch's results. A method's values may still
            change while it has no checkpoint or result here.
          data: what a report or a model must know of the data.
        """
        hosts.from_leader(lambda: self._claim(config, identity, data))

    def record(self) -> dict[str, Any]:
        """Reads config.json on this host, without a broadcast to the others."""
        if not self._config_path.exists():
            raise UsageError(f"{self.path} is not a workdir: it has no config.json")
        return read_json(self._config_path, keys=("config", "data", "identity", "environments"))

    def results(self) -> dict[str, Any]:
        return hosts.from_leader(self.read_results)

    def add_run(self, run: dict[str, Any]) -> None:
        def write() -> None:
            write_json(self._results_path, {"runs": [*self.read_results()["runs"], run]})

        hosts.from_leader(write)

    def _claim(self, config: dict[str, Any], identity: Identity, data: dict[str, Any]) -> None:
        stored: dict[str, Any] = {"identity": {}, "environments": []}
        if self._config_path.exists():
            stored = self.record()
            self._require_same(stored["identity"], identity)
        else:
            for name in ("results.json", "checkpoints"):
                if (self.path / name).exists():
                    raise UsageError(
                        f"workdir {self.path} has {name} but no config.json to say what made "
                        f"it. Choose another {self._flag}."
                    )
        self.read_results()  # A damaged file is better found before training than after.
        environments = stored["environments"]
        if (environment := describe_environment()) not in environments:
            environments.append(environment)
        record = {"config": config, "data": data, "identity": stored["identity"] | identity}
        write_json(self._config_path, record | {"environments": environments})

    def read_results(self) -> dict[str, Any]:
        """Reads results.json on this host, without a broadcast to the others."""
        if not self._results_path.exists():
            return {"format_version": FORMAT_VERSION, "runs": []}
        return read_json(self._results_path, keys=("runs",))

    def _require_same(self, stored: Identity, identity: Identity) -> None:
        runs = self.read_results()["runs"]
        started = {join_variant(run["method"], run["variant"]) for run in runs}
        started |= {folder.name for folder in self.path.glob("checkpoints/*/*")}
        changes = [
            f"{name} was {before!r} and is now {now!r}"
            for name, before, now in differences(stored, identity, started)
        ]
        if changes:
            raise UsageError(
                f"workdir {self.path} holds another experiment: {'; '.join(changes)}. "
                f"Undo the change, or choose another {self._flag}."
            )
