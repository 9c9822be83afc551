"""Writes a phase's loss terms to JSONL and TensorBoard."""

import json
import math
import socket
import tempfile
import time
from pathlib import Path
from typing import Any

from spma_jax.storage.records import FORMAT_VERSION
from spma_jax.system import files


class PhaseLog:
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
    """Returns a line of terms.jsonl, or None for a damaged one."""
    try:
        line = json.loads(text)
        return line if line["step"] > 0 and all(map(math.isfinite, line.values())) else None
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        return None
