"""Turns SIGTERM and Ctrl-C into `Interrupted`, at a moment when no work is lost."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from spma_jax.system.errors import Interrupted

# Signals belong to the process, and so does their handler. The last is the one in force.
_installed: list["Interrupts"] = []


class Interrupts:
    """Raises `Interrupted` on a signal. In `deferred`, it waits for the caller's next `check`.

    With several hosts, pass `on_any_host`. A host that stopped alone would leave the others
    waiting, so they then stop only at a `check` or a `poll`, or while `working_alone`.
    """

    def __init__(self, on_any_host: Callable[[bool], bool] | None = None) -> None:
        self._on_any_host = on_any_host
        self.requested = False
        self._deferring = False
        self._is_alone = on_any_host is None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as restore:
            # Python lets only the main thread handle signals.
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    previous = signal.signal(number, self._handle)
                    restore.callback(signal.signal, number, previous or signal.SIG_DFL)
            _installed.append(self)
            restore.callback(_installed.remove, self)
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
        """Raises `Interrupted` if this host, or any other, has had a signal."""
        requested = self._on_any_host(self.requested) if self._on_any_host else self.requested
        if requested:
            raise Interrupted

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.requested = True
        if self._is_alone and not self._deferring:
            self._is_alone = self._on_any_host is None  # The others must still be told.
            raise Interrupted


def _of_several_hosts() -> Interrupts | None:
    """Returns the handler in force, if several hosts share it and it may stop them now."""
    if _installed and _installed[-1]._on_any_host and not _installed[-1]._deferring:
        return _installed[-1]
    return None


def poll() -> None:
    """Stops all hosts if any has had a signal. Every host must call it, in long shared work."""
    if interrupts := _of_several_hosts():
        interrupts.check()


@contextlib.contextmanager
def working_alone() -> Iterator[None]:
    """Lets a signal stop this host at once. The caller must then tell the other hosts."""
    interrupts = _of_several_hosts()
    if interrupts is None:
        yield
        return
    try:
        interrupts._is_alone = True
        if interrupts.requested:
            raise Interrupted
        yield
    finally:
        interrupts._is_alone = False
