"""Progress through a whole run: a bar on a terminal, plain lines elsewhere."""

import sys
import time

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 30.0
_COUNTS = "{n_fmt}/{total_fmt} steps, {elapsed} spent, {remaining} left"


class Progress:
    """Counts the steps that this launch has to train. Writes to standard error."""

    def __init__(self, total_steps: int, *, silent: bool = False) -> None:
        self._silent = silent
        self._total, self._done, self.phase = total_steps, 0, ""
        self._started = self._last_line = time.monotonic()
        self._bar = None
        if sys.stderr.isatty() and total_steps and not silent:
            layout = "{desc} {percentage:3.0f}%|{bar}| " + _COUNTS
            self._bar = tqdm(total=total_steps, bar_format=layout, smoothing=0, leave=False)

    def say(self, message: str) -> None:
        if not self._silent:
            tqdm.write(message, file=sys.stderr)

    def start_phase(self, phase: str, restored_steps: int) -> None:
        """Restored steps leave the total, since they say nothing about the speed."""
        self.phase = phase
        self._total -= restored_steps
        if self._bar is not None:
            self._bar.total = self._total
            self._bar.set_description_str(phase)

    def advance(self, *, ends_phase: bool) -> None:
        self._done += 1
        now = time.monotonic()
        if self._done == 1:
            # The first step compiles, which would inflate the time left for long after.
            self._started = self._last_line = now
            if self._bar is not None:
                self._bar.reset()
        if self._bar is not None:
            self._bar.update()
        elif ends_phase or now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            counts = tqdm.format_meter(
                self._done, self._total, now - self._started, bar_format=_COUNTS
            )
            self.say(f"{self.phase}: {counts}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
