"""Checks each step's loss terms, and writes them to JSONL and TensorBoard."""

import collections
import json
import math
from pathlib import Path
from typing import Any

import jax

from spma_jax.errors import DivergedError
from spma_jax.training.procedure import Task
from spma_jax.training.storage import FORMAT_VERSION

# Terms are read this many dispatches late, so the device always has its next one queued.
_DISPATCHES_IN_FLIGHT = 2


class TermLog:
    """The log of one phase. With no folder, it only checks the terms."""

    def __init__(
        self, folder: Path | None, resumed_step: int, task: Task, log_every: int, tell: Any = None
    ) -> None:
        self._files = None if folder is None else _Files(folder, resumed_step)
        self._task, self._log_every, self._tell = task, log_every, tell
        self._pending: collections.deque[tuple[range, Any]] = collections.deque()

    def add(self, steps: range, terms: dict[str, jax.Array]) -> None:
        """Queues the terms of a dispatch that may still be running. Steps count from 1."""
        for term in terms.values():
            term.copy_to_host_async()
        self._pending.append((steps, terms))
        if len(self._pending) > _DISPATCHES_IN_FLIGHT:
            self._record(*self._pending.popleft())

    def flush(self) -> None:
        """Waits for every queued step. Raises `DivergedError` if one was not finite."""
        while self._pending:
            self._record(*self._pending.popleft())
        if self._files:
            self._files.board.flush()

    def close(self) -> None:
        if self._files:
            self._files.close()

    def _record(self, steps: range, terms: Any) -> None:
        terms = jax.device_get(terms)
        for index, step in enumerate(steps):
            # Under pmap, further equal rows follow for the other devices.
            values = {name: float(term.flat[index]) for name, term in terms.items()}
            _require_finite(values, step)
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
        from tensorboardX import SummaryWriter  # It is slow to load.

        folder.mkdir(parents=True, exist_ok=True)
        self._lines = (folder / "terms.jsonl").open("a+b")
        self._lines.seek(0)
        kept = 0
        for line in self._lines:
            # Only a line written after the checkpoint can have been cut off.
            if not line.endswith(b"\n") or _step_of(line) > resumed_step:
                break
            kept += len(line)
        self._lines.truncate(kept)
        # The suffix keeps a launch within the same second from overwriting the last one's file.
        self.board = SummaryWriter(
            str(folder.absolute()), purge_step=resumed_step + 1, filename_suffix=f".{resumed_step}"
        )

    def write(self, step: int, epoch: int, values: dict[str, float]) -> None:
        record = {"format_version": FORMAT_VERSION, "step": step, "epoch": epoch, **values}
        self._lines.write(json.dumps(record).encode() + b"\n")
        self._lines.flush()
        for name, value in values.items():
            self.board.add_scalar(name, value, step)

    def close(self) -> None:
        self._lines.close()
        self.board.close()


def _step_of(line: bytes) -> int:
    """Returns a log line's step, or 0 for a damaged line, which is then kept and does no harm."""
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return 0
