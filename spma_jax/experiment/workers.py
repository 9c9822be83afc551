"""Trains an experiment's runs side by side, in processes that each have their own devices.

The launching process keeps the workdir's lock, and alone writes its results. A worker makes the
same plan, and then trains each assignment that it is sent.
"""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple, cast

import jax
from ml_collections import ConfigDict
from tqdm import tqdm

from spma_jax.experiment.config.loading import Objects
from spma_jax.experiment.experiment import PROTOCOLS, Ended, Experiment
from spma_jax.experiment.plan import make_plan
from spma_jax.model.learning.recording import Callback, Checkpointing, advice_on_memory
from spma_jax.settings.identity import Identity
from spma_jax.settings.run import Settings
from spma_jax.system import hosts, processes
from spma_jax.system.errors import DivergedError, UsageError
from spma_jax.system.files import bucket_errors
from spma_jax.system.interrupts import Interrupts
from spma_jax.training.devices import Devices
from spma_jax.training.loop import Trainer
from spma_jax.training.progress import Progress

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_COUNTS = 0.5

Send = Callable[..., None]  # takes the kind of a message to the launching process, and its values


class _Assignment(NamedTuple):
    seed: int
    methods: tuple[str, ...]  # Several share their networks, and so go one after another.
    first_folder: str
    is_first_task: bool  # If so, it trains only that, for all the assignments that wait for it.


class Workers(NamedTuple):
    count: int  # type: ignore[assignment]  # A tuple has a method of this name.
    load_config: Callable[[], ConfigDict]  # A new process calls it first, so it must pickle.

    def devices_of_each(self) -> Devices:
        if hosts.count() > 1 or jax.default_backend() == "tpu":
            raise UsageError(
                "--jobs needs one host, with CPUs or GPUs. Elsewhere, give each launch a share of "
                "the runs by --config.sweep.jobs and --config.sweep.index."
            )
        return Devices.all() if jax.default_backend() == "cpu" else Devices(1)

    @contextlib.contextmanager
    def learning(
        self,
        experiment: Experiment,
        missing: Mapping[int, Sequence[str]],
        progress: Progress,
        tell: Callback,
    ) -> Iterator[Iterator[Ended]]:
        """Yields the runs as they end."""
        plan, waiting = experiment.plan, _assignments(experiment, missing)
        serve = functools.partial(
            _serve, self.load_config, plan.given, plan.identity, experiment.workdir
        )
        count = min(self.count, sum(not each.is_first_task for each in waiting))
        if count:
            progress.say(f"Training in {count} processes")
        gpus = jax.local_device_count() if jax.default_backend() == "gpu" else 0
        with processes.children(count, serve, gpus) as idle:
            yield _Schedule(waiting, list(idle), progress, tell).runs()


def _assignments(experiment: Experiment, missing: Mapping[int, Sequence[str]]) -> list[_Assignment]:
    found = []
    for seed, methods in missing.items():
        by_first: dict[str, dict[str, tuple[str, ...]]] = {}
        for run in experiment.runs(seed, methods, to_count=True):
            groups, name = by_first.setdefault(run.first_folder, {}), run.sequence.name
            key = run.sharing.key or f"only {name}"
            groups[key] = *groups.get(key, ()), name
        for folder, groups in by_first.items():
            together = list(groups.values())
            found.append(_Assignment(seed, together[0][:1], folder, is_first_task=True))
            found += [_Assignment(seed, each, folder, is_first_task=False) for each in together]
    return found


class _Schedule:
    """Gives each idle worker the earliest assignment that is ready, and takes in their messages."""

    def __init__(
        self, waiting: list[_Assignment], idle: list[Connection], progress: Progress, tell: Callback
    ) -> None:
        self._waiting, self._idle, self._progress = waiting, idle, progress
        self._busy: dict[Connection, _Assignment] = {}
        self._handlers: dict[str, Callable[..., object]] = {
            "log": logger.log,
            "event": tell,
            "steps": self._count,
            "skip": progress.skip,
        }

    def runs(self) -> Iterator[Ended]:
        while self._waiting or self._busy:
            while self._idle and (ready := self._next()):
                self._waiting.remove(ready)
                self._busy[worker := self._idle.pop()] = ready
                with contextlib.suppress(ConnectionError):  # Its last message will say why.
                    worker.send(ready)
            for sender in wait(list(self._busy)):
                yield from self._receive(cast(Connection, sender))

    def _next(self) -> _Assignment | None:
        untrained = {each.first_folder for each in self._busy.values() if each.is_first_task}
        return next((each for each in self._waiting if each.first_folder not in untrained), None)

    def _receive(self, worker: Connection) -> Iterator[Ended]:
        """Acts on the worker's next message, and yields any runs that it ends."""
        try:
            kind, *values = worker.recv()
        except (EOFError, ConnectionError):
            raise OSError(
                "one of the --jobs has died. If it left no message, memory may have run out: "
                "repeat the command with fewer."
            ) from None
        if kind == "error":
            raise values[0]
        if kind == "first failed":
            folder = self._busy[worker].first_folder
            for lost in [each for each in self._waiting if each.first_folder == folder]:
                self._waiting.remove(lost)
                yield from (Ended(lost.seed, name, {}, values[0]) for name in lost.methods)
        elif kind == "ended":
            yield values[0]
        elif kind == "idle":
            del self._busy[worker]
            self._idle.append(worker)
        else:
            self._handlers[kind](*values)

    def _count(self, title: str, steps: int, ends_phase: bool) -> None:
        self._progress.start_phase("", title)
        self._progress.advance(steps, ends_phase=ends_phase)


def _serve(
    load_config: Callable[[], ConfigDict],
    given: Settings,
    identity: Identity,
    workdir: Path,
    launcher: Connection,
) -> None:
    """Is the whole life of a worker."""

    def send(*message: object) -> None:
        with contextlib.suppress(ConnectionError):  # The launch has ended, and SIGTERM follows.
            launcher.send(message)

    tqdm.set_lock(threading.RLock())  # Its usual one would be reported as leaked after a signal.
    library, interrupts = logging.getLogger("spma_jax"), Interrupts()
    library.propagate, library.handlers = False, [logging.NullHandler()]
    try:
        objects, read_data = Objects.of(load_config()), PROTOCOLS[given.protocol].read_data
        plan = make_plan(given, objects, read_data, identity)
        if plan.identity != identity:
            raise UsageError(
                "the data or the config's code has changed since the launch began. Undo that, "
                "and repeat the command."
            )
        experiment = Experiment(plan, workdir, Devices.all())
        library.addHandler(_RelayedLog(send))  # The launch has said all that came before.
        library.setLevel(logging.INFO)
        tell = functools.partial(send, "event")
        recorder = functools.partial(Checkpointing, workdir, plan.settings, interrupts, tell)
        length = plan.settings.steps_per_dispatch
        trainer = Trainer(Devices.all(), _RelayedProgress(send), recorder, length)
        with interrupts.installed(), advice_on_memory(), bucket_errors():
            while True:
                _train(experiment, trainer, interrupts, launcher.recv(), send)
                send("idle")
    except (UsageError, OSError, MemoryError, KeyboardInterrupt) as error:
        send("error", error)


def _train(
    experiment: Experiment, trainer: Trainer, interrupts: Interrupts, work: _Assignment, send: Send
) -> None:
    if work.is_first_task:
        try:
            next(experiment.runs(work.seed, work.methods)).train_shared(trainer)
        except DivergedError as error:
            send("first failed", str(error))
    else:
        reader = replace(trainer, progress=Progress(0, silent=True))  # of the finished first task
        for run in experiment.learn(trainer, interrupts, work.seed, work.methods, reader):
            send("ended", run)


class _RelayedLog(logging.Handler):
    def __init__(self, send: Send) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send("log", record.levelno, record.getMessage())


class _RelayedProgress(Progress):
    """Counts on the launching process's bar."""

    def __init__(self, send: Send) -> None:
        super().__init__(0)
        self._send, self._unsent, self._sent_at = send, 0, 0.0

    def skip(self, steps: int) -> None:
        self._send("skip", steps)

    def advance(self, count: int = 1, *, ends_phase: bool) -> None:
        self._unsent += count
        if ends_phase or time.monotonic() - self._sent_at > _SECONDS_BETWEEN_COUNTS:
            self._send("steps", self._title, self._unsent, ends_phase)
            self._unsent, self._sent_at = 0, time.monotonic()
