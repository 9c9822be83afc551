"""Reads each step's loss terms from the devices, and fails a phase that has diverged."""

import collections
import math
from collections.abc import Callable

import jax

from spma_jax.system.errors import DivergedError
from spma_jax.training.step import Terms

# Terms are read this many dispatches late, so the device always has its next one queued.
_DISPATCHES_IN_FLIGHT = 2
_BLOW_UP = 100  # times the first total, or times 1 if that is smaller


class TermQueue:
    """Hands each step's number, from 1, and its checked terms to `record`."""

    def __init__(self, record: Callable[[int, dict[str, float]], None]) -> None:
        self._record, self._first_total = record, math.nan
        self._pending: collections.deque[tuple[range, Terms]] = collections.deque()

    def add(self, steps: range, terms: Terms) -> None:
        """Queues the terms of a dispatch that may still be running."""
        for term in terms.values():
            term.copy_to_host_async()
        self._pending.append((steps, terms))
        if len(self._pending) > _DISPATCHES_IN_FLIGHT:
            self._read(*self._pending.popleft())

    def flush(self) -> None:
        """Waits for every queued step. Raises `DivergedError` if one has diverged."""
        while self._pending:
            self._read(*self._pending.popleft())

    def _read(self, steps: range, terms: Terms) -> None:
        on_host = jax.device_get(terms)
        for index, step in enumerate(steps):
            # Under pmap, further equal rows follow for the other devices.
            values = {name: float(term.flat[index]) for name, term in on_host.items()}
            self._check(values, step)
            self._record(step, values)

    def _check(self, values: dict[str, float], step: int) -> None:
        if broken := {name: value for name, value in values.items() if not math.isfinite(value)}:
            causes = broken.keys() - {"total", "gradient_norm"} or broken.keys()
            found = ", ".join(f"{name} is {broken[name]}" for name in sorted(causes))
            raise DivergedError(f"{found} at step {step}")
        if math.isnan(self._first_total):
            self._first_total = values["total"]
        first, total = self._first_total, values["total"]
        if total > _BLOW_UP * max(abs(first), 1):
            raise DivergedError(f"its loss rose from {first:.3g} to {total:.3g} by step {step}")
