"""Progress through a whole run: a bar on a terminal, and log lines elsewhere."""

import logging
import time

from tqdm import tqdm

from spma_jax.system.messages import as_text, progress_bar

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30.0
_COUNTS = "{n_fmt}/{total_fmt} {unit}, {elapsed} spent, {remaining} left"


class Progress:
    """Counts the steps that this launch has to train, or the images whose features it needs."""

    def __init__(self, total_steps: int, *, silent: bool = False, unit: str = "steps") -> None:
        self._silent, self._total, self._done = silent, total_steps, 0
        self._unit = unit
        self.folder = self._title = ""  # of the phase in training
        self._started = self._last_line = time.monotonic()
        layout = "{desc} {percentage:3.0f}%|{bar}| " + _COUNTS
        hidden = silent or not total_steps
        self._bar = progress_bar(
            total=total_steps, bar_format=layout, unit=unit, smoothing=0, hidden=hidden
        )

    def say(self, message: str) -> None:
        if not self._silent:
            logger.info(message)

    def start_phase(self, folder: str, title: str) -> None:
        self.folder, self._title = folder, title
        self._bar.set_description_str(as_text(title))

    def skip(self, steps: int) -> None:
        """Removes already trained steps from the total, so they do not skew the time estimate."""
        self._bar.total = self._total = self._total - steps

    def advance(self, count: int = 1, *, ends_phase: bool) -> None:
        if not self._done:
            # The first step compiles, which would inflate the time left for long after.
            self._started = self._last_line = time.monotonic()
            self._bar.reset()
        self.advance_by(count, ends_phase=ends_phase)

    def advance_by(self, count: int, *, ends_phase: bool = False) -> None:
        self._done, now = self._done + count, time.monotonic()
        self._bar.update(count)
        if self._bar.disable and (ends_phase or now - self._last_line >= _SECONDS_BETWEEN_LINES):
            self._last_line = now
            counts = self._done, self._total, now - self._started
            line = tqdm.format_meter(*counts, bar_format=_COUNTS, unit=self._unit)
            self.say(f"{self._title}: {line}")

    def close(self) -> None:
        self._bar.close()
