"""Turns SIGTERM and Ctrl-C into `Interrupted`, at a moment when no work is lost."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from spma_jax.errors import Interrupted


class Interrupts:
    """Raises `Interrupted` on a signal. In `deferred`, it waits for the caller's next `check`.

    With several hosts, pass `on_any_host`. They then stop only at a `check`, all at the same one.
    """

    def __init__(self, on_any_host: Callable[[bool], bool] | None = None) -> None:
        self._on_any_host = on_any_host
        self.requested = False
        self._deferring = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as restore:
            # Python lets only the main thread handle signals.
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    previous = signal.signal(number, self._handle)
                    restore.callback(signal.signal, number, previous or signal.SIG_DFL)
            yield

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False
        self.check()

    def check(self) -> None:
        if (self._on_any_host or bool)(self.requested):
            raise Interrupted

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.requested = True
        if not (self._deferring or self._on_any_host):
            raise Interrupted
