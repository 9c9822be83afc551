"""Checks each step's loss terms, and writes them to JSONL and TensorBoard."""

import collections
import json
import math
import socket
import tempfile
import time
from pathlib import Path
from typing import Any

import jax

from spma_jax.storage.records import FORMAT_VERSION
from spma_jax.system import files
from spma_jax.system.errors import DivergedError
from spma_jax.training.procedure import Task

# Terms are read this many dispatches late, so the device always has its next one queued.
_DISPATCHES_IN_FLIGHT = 2
_BLOW_UP = 100  # times the first total, or times 1 if that is smaller


class TermLog:
    """The log of one phase. With no folder, it only checks the terms."""

    def __init__(
        self, folder: Path | None, resumed_step: int, task: Task, log_every: int, tell: Any = None
    ) -> None:
        self._files = None if folder is None else _Files(folder, resumed_step)
        self._task, self._log_every, self._tell = task, log_every, tell
        self._first_total: float | None = None
        self._pending: collections.deque[tuple[range, Any]] = collections.deque()

    def add(self, steps: range, terms: dict[str, jax.Array]) -> None:
        """Queues the terms of a dispatch that may still be running. Steps count from 1."""
        for term in terms.values():
            term.copy_to_host_async()
        self._pending.append((steps, terms))
        if len(self._pending) > _DISPATCHES_IN_FLIGHT:
            self._record(*self._pending.popleft())

    def flush(self) -> None:
        """Waits for every queued step. Raises `DivergedError` if one has diverged."""
        while self._pending:
            self._record(*self._pending.popleft())

    def save(self) -> None:
        """Makes the log outlast this process."""
        self.flush()
        if self._files:
            self._files.send()

    def close(self) -> None:
        if self._files:
            self._files.close()

    def _watch(self, total: float, step: int) -> None:
        first = self._first_total = total if self._first_total is None else self._first_total
        if total > _BLOW_UP * max(abs(first), 1):
            raise DivergedError(f"its loss rose from {first:.3g} to {total:.3g} by step {step}")

    def _record(self, steps: range, terms: Any) -> None:
        terms = jax.device_get(terms)
        for index, step in enumerate(steps):
            # Under pmap, further equal rows follow for the other devices.
            values = {name: float(term.flat[index]) for name, term in terms.items()}
            _require_finite(values, step)
            self._watch(values["total"], step)
            if self._files and (step % self._log_every == 0 or step in (1, self._task.steps)):
                self._files.write(step, 1 + (step - 1) // self._task.steps_per_epoch, values)
                if self._tell:
                    self._tell(step, values)


def _require_finite(values: dict[str, float], step: int) -> None:
    if broken := {name: value for name, value in values.items() if not math.isfinite(value)}:
        causes = broken.keys() - {"total", "gradient_norm"} or broken.keys()
        found = ", ".join(f"{name} is {broken[name]}" for name in sorted(causes))
        raise DivergedError(f"{found} at step {step}")


class _Files:
    """A phase's JSONL and TensorBoard logs. Opening them drops entries after `resumed_step`."""

    def __init__(self, folder: Path, resumed_step: int) -> None:
        from tensorboardX.proto.event_pb2 import Event, SessionLog  # It is slow to load.
        from tensorboardX.record_writer import RecordWriter

        # A bucket's files cannot grow, so they are written here and sent at each save.
        self._folder, self._is_staged = folder, files.is_remote(folder)
        self._local = Path(tempfile.mkdtemp()) if self._is_staged else folder
        path = folder / "terms.jsonl"
        lines = map(parsed_line, path.read_bytes().splitlines() if path.is_file() else ())
        kept = (json.dumps(line) + "\n" for line in lines if line and line["step"] <= resumed_step)
        files.write_whole(self._local / "terms.jsonl", "".join(kept))
        # The step keeps a launch within the same second from adding to the last one's file.
        name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{resumed_step}"
        # No `SummaryWriter`, whose thread would die of a full disk and leave the run waiting,
        # and no `EventsWriter`, which then fails to close its file and prints a second error.
        self._board = RecordWriter(str(self._local.absolute() / name))
        restart = Event(step=resumed_step + 1, session_log=SessionLog(status=SessionLog.START))
        self._add_events(Event(file_version="brain.Event:2"), restart)

    def write(self, step: int, epoch: int, values: dict[str, float]) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.summary import scalar

        record = {"format_version": FORMAT_VERSION, "step": step, "epoch": epoch, **values}
        path = self._local / "terms.jsonl"
        with files.writing(path), path.open("ab") as file:
            file.write(json.dumps(record).encode() + b"\n")
        self._add_events(*(Event(step=step, summary=scalar(*term)) for term in values.items()))

    def send(self) -> None:
        if self._is_staged:
            files.copy(self._local, self._folder)

    def close(self) -> None:
        with files.writing(self._local):
            self._board.close()
        if self._is_staged:
            self.send()
            files.remove(self._local)

    def _add_events(self, *events: Any) -> None:
        with files.writing(self._local):
            for event in events:
                event.wall_time = time.time()
                self._board.write(event.SerializeToString())
            self._board.flush()


def parsed_line(text: bytes) -> dict[str, float] | None:
    """A line of terms.jsonl, or None for a damaged one."""
    try:
        line = json.loads(text)
        return line if line["step"] > 0 and all(map(math.isfinite, line.values())) else None
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        return None
