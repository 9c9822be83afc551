"""Locks between processes, which a killed holder never leaves locked."""

import _thread
import contextlib
import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from spma_jax.system import files

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_BEATS = 5.0
_BEATS_UNTIL_DEAD = 12


class InUseError(Exception):
    """Another process holds the lock."""


def held(path: Path) -> contextlib.AbstractContextManager[object]:
    """Takes the lock at once, or raises `InUseError`. Leaving the context frees it."""
    while not files.is_remote(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        # No `FileLock`, which expects a deleted file to have no links. On NFS an open one has.
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(path.open("ab"))
            try:
                if not files.flock(file):
                    break
            except BlockingIOError:
                raise InUseError from None
            if files.is_at(file, path):  # Its last holder may have deleted it.
                return stack.pop_all()
    return _Lease(path.with_name(f"{path.name}.lease"))


@contextlib.contextmanager
def in_turn(path: Path, work: str) -> Iterator[None]:
    """Waits for the lock and holds it. The last holder may have done `work` in the meantime."""
    lock, has_waited = None, False
    while lock is None:
        try:
            lock = held(path)
        except InUseError:
            if not has_waited:
                logger.info(f"Waiting for another process to {work}")
            has_waited = True
            time.sleep(_SECONDS_BETWEEN_BEATS / 10)
    with lock:
        try:
            yield
        finally:
            if not files.is_remote(path):
                path.unlink(missing_ok=True)


class _Lease:
    """A lock for places with no flock: a file that its holder keeps rewriting.

    Others watch it for changes, so that no two hosts' clocks are compared.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._token, self._ended = path, uuid.uuid4().hex, threading.Event()
        self._outlive(self._read())
        self._write(0)
        # Of processes that start together, the last to write has it.
        time.sleep(_SECONDS_BETWEEN_BEATS / 2)
        if not self._is_ours():
            raise InUseError
        self._beating = threading.Thread(target=self._beat, daemon=True)
        self._beating.start()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._beating.join()
        if self._is_ours():
            self._path.unlink(missing_ok=True)

    def _outlive(self, seen: bytes) -> None:
        """Waits until the holder is gone or has missed its beats. Raises if it is alive."""
        if not seen:
            return
        for beat in range(_BEATS_UNTIL_DEAD):
            if beat == 2:
                logger.info(f"Waiting up to a minute for {self._path} to run out")
            time.sleep(_SECONDS_BETWEEN_BEATS)
            now = self._read()
            if not now:
                return
            if now != seen:
                raise InUseError

    def _beat(self) -> None:
        count = 0
        while not self._ended.wait(_SECONDS_BETWEEN_BEATS):
            count += 1
            with contextlib.suppress(Exception):  # A missed beat is made up for by the next.
                if self._read() and not self._is_ours():
                    logger.warning(f"another process has taken over {self._path}")
                    return _thread.interrupt_main()
                self._write(count)

    def _is_ours(self) -> bool:
        return self._token.encode() in self._read()

    def _read(self) -> bytes:
        try:
            return self._path.read_bytes() if self._path.exists() else b""
        except FileNotFoundError:
            return b""

    def _write(self, count: int) -> None:
        holder = {"host": socket.gethostname(), "pid": os.getpid(), "token": self._token}
        # Of one length, since a bucket's client may remember a file's size.
        files.write_whole(self._path, json.dumps(holder | {"beat": count}).ljust(400))
