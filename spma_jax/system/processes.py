"""Starts child processes that each have their own share of the cores, and any one GPU."""

import contextlib
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection

from spma_jax.system.cpu_tuning import usable_cores

Serve = Callable[[Connection], None]


@contextlib.contextmanager
def children(count: int, serve: Serve, gpus: int) -> Iterator[list[Connection]]:
    """Runs `serve` in each. At the end they get SIGTERM, and the time to save their work."""
    context = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork.
    connections, processes = [], []
    try:
        for index in range(count):
            ours, theirs = context.Pipe()
            process = context.Process(target=_until_orphaned, args=(serve, theirs))
            with theirs, _inherited_share(index, count, gpus):
                process.start()
            connections.append(ours)
            processes.append(process)
        yield connections
    finally:
        for process, connection in zip(processes, connections, strict=True):
            process.terminate()
            connection.close()
        try:
            for process in processes:
                process.join()
        finally:  # After a second signal, none may write on while its parent frees the locks.
            for process in processes:
                process.kill()
                process.join()


@contextlib.contextmanager
def _inherited_share(index: int, count: int, gpus: int) -> Iterator[None]:
    """Narrows what a child inherits, since libraries count their threads as they are imported."""
    variables = {"OMP_NUM_THREADS": str(max(usable_cores() // count, 1))}
    if gpus:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = visible.split(",") if visible else range(gpus)
        variables["CUDA_VISIBLE_DEVICES"] = str(names[index % gpus])
    with contextlib.ExitStack() as restore:
        for name, value in variables.items():
            if name in os.environ:
                restore.callback(os.environ.__setitem__, name, os.environ[name])
            else:
                restore.callback(os.environ.pop, name)
            os.environ[name] = value
        if sys.platform == "linux":
            cores = sorted(os.sched_getaffinity(0))
            restore.callback(os.sched_setaffinity, 0, cores)
            os.sched_setaffinity(0, share_of_cores(cores, index, count))
        yield


def share_of_cores(cores: Sequence[int], index: int, count: int) -> Sequence[int]:
    """Returns as many cores for every child, since their number decides how a CPU rounds."""
    size = max(len(cores) // count, 1)
    start = index * size % len(cores)
    return cores[start : start + size]


def _until_orphaned(serve: Serve, connection: Connection) -> None:
    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)  # The parent's locks are free now, so nothing more may be written.

    threading.Thread(target=end_with_parent, daemon=True).start()
    with contextlib.suppress(KeyboardInterrupt, EOFError, ConnectionError):
        serve(connection)
