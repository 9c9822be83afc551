"""Keeps the processes of one run in step. With one process, each function is a plain call.

Only the leader, process 0, touches the workdir, so hosts need no shared disk. Every process must
call these functions in the same order.
"""

import atexit
import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from flax import serialization
from jax.experimental import multihost_utils

from spma_jax.errors import DivergedError, UsageError

Result = TypeVar("Result")

_SMALL_PIECE, _LARGE_PIECE = 2**16, 2**22


class _SharedUsageError(UsageError):
    """Raised on every host at once."""


class _SharedOSError(OSError):
    """Raised on every host at once."""


def join(
    coordinator: str | None, num_processes: int | None, process_id: int | None, cluster: str | None
) -> None:
    """Connects to the other processes. It looks for a cluster only if one is named."""
    if jax.distributed.is_initialized():
        return
    # JAX's own handler would take SIGTERM from `Interrupts`.
    jax.config.update("jax_enable_preemption_service", False)
    # JAX picks the GPU by the task's number on its node, but with --gpus-per-task a task sees only
    # its own, numbered from 0.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    is_bound = os.environ.get("SLURM_GPUS_PER_TASK") or (visible[0] and len(visible) == 1)
    picks = cluster == "slurm" and is_bound and "JAX_LOCAL_DEVICE_IDS" not in os.environ
    place = coordinator, num_processes, process_id, list(range(len(visible))) if picks else None
    try:
        jax.distributed.initialize(*place, cluster_detection_method=cluster or "deactivate")
    except KeyError as error:
        raise UsageError(
            f"--cluster={cluster} needs the variable {error}. Under Slurm, start it with srun."
        ) from error
    except (ValueError, RuntimeError) as error:
        where = f"--cluster={cluster}" if cluster else f"--coordinator={coordinator}"
        raise UsageError(f"cannot join the other hosts by {where}: {error}") from error
    if jax.default_backend() == "cpu":
        # Under JAX 0.12, CPU hosts hang in the first step of a program that comes from the cache.
        jax.config.update("jax_enable_compilation_cache", False)


@contextlib.contextmanager
def leaving_after_a_lone_fault(exit_code: int) -> Iterator[None]:
    """After an error on this host alone, exits without JAX's wait for others, which would hang."""
    try:
        yield
    except (_SharedUsageError, _SharedOSError, DivergedError):
        raise
    except Exception:
        if jax.process_count() > 1:
            atexit.register(os._exit, exit_code)
        raise


def is_leader() -> bool:
    return jax.process_index() == 0


def any_of(flag: bool) -> bool:
    if jax.process_count() == 1:
        return flag
    return bool(multihost_utils.process_allgather(np.array(flag)).any())


def on_all(action: Callable[[], Result]) -> Result:
    """Runs `action` on every host. If it fails on one, all raise, so that none waits for ever."""
    if jax.process_count() == 1:
        return action()
    failure = None
    try:
        result = action()
    except (UsageError, OSError) as error:
        failure = [isinstance(error, UsageError), str(error)]
    failed = multihost_utils.process_allgather(np.array(failure is not None))
    if failed.any():
        source = int(failed.argmax())
        is_usage, message = _broadcast(failure, source)
        raise (_SharedUsageError if is_usage else _SharedOSError)(f"process {source}: {message}")
    return result


def from_leader(action: Callable[[], Any]) -> Any:
    """Runs `action` on the leader, and gives all hosts its result: JSON values, with arrays."""
    if jax.process_count() == 1:
        return action()
    return _broadcast(on_all(action if is_leader() else lambda: None), 0)


def _broadcast(value: Any, source: int) -> Any:
    is_source = jax.process_index() == source
    # In place, since a copy of the tree would sort its keys.
    packed = serialization.msgpack_serialize([value if is_source else None], in_place=True)
    # In two parts, since the length may not fit an int32.
    parts = np.array(divmod(len(packed), _LARGE_PIECE), np.int32)
    whole, rest = multihost_utils.broadcast_one_to_all(parts, is_source).tolist()
    size = whole * _LARGE_PIECE + rest
    # Each new array length compiles again, so pieces come in only two lengths.
    length = _SMALL_PIECE if size <= _SMALL_PIECE else _LARGE_PIECE
    received = bytearray()
    for start in range(0, size, length):
        piece = np.frombuffer(packed[start : start + length].ljust(length), np.uint8)
        received += multihost_utils.broadcast_one_to_all(piece, is_source)[: size - start].data
    return serialization.msgpack_restore(bytes(received))[0]
