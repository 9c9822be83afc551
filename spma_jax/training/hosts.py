"""Keeps the processes of one run in step. With one process, each function is a plain call.

Only the leader, process 0, touches the workdir, so hosts need no shared disk. Every process must
call these functions in the same order.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from flax import serialization
from jax.experimental import multihost_utils

from spma_jax.errors import UsageError

Result = TypeVar("Result")

_SHARED_ERRORS = {"usage": UsageError, "system": OSError}


def join(
    coordinator: str | None, num_processes: int | None, process_id: int | None, cluster: str | None
) -> None:
    """Connects to the other processes. It looks for a cluster only if one is named."""
    # JAX's own handler would take SIGTERM from `Interrupts`.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            coordinator, num_processes, process_id, cluster_detection_method=cluster or "deactivate"
        )
    except (ValueError, RuntimeError) as error:
        where = f"--cluster={cluster}" if cluster else f"--coordinator={coordinator}"
        raise UsageError(f"cannot join the other hosts by {where}: {error}") from error


def is_leader() -> bool:
    return jax.process_index() == 0


def any_of(flag: bool) -> bool:
    if jax.process_count() == 1:
        return flag
    return bool(multihost_utils.process_allgather(np.array(flag)).any())


def on_all(action: Callable[[], Result]) -> Result:
    """Runs `action` on every host. If one refuses, all do, so that none waits for ever."""
    if jax.process_count() == 1:
        return action()
    failure = None
    try:
        result = action()
    except (UsageError, OSError) as error:
        failure = ["usage" if isinstance(error, UsageError) else "system", str(error)]
    failed = multihost_utils.process_allgather(np.array(failure is not None))
    if failed.any():
        source = int(failed.argmax())
        kind, message = _broadcast(failure, source)
        raise _SHARED_ERRORS[kind](f"process {source}: {message}")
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
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(packed)), is_source))
    # Each new length compiles, so there are few.
    padded = np.frombuffer(packed.ljust(max(1 << size.bit_length(), 1 << 16)), np.uint8)
    received = multihost_utils.broadcast_one_to_all(padded, is_source)
    return serialization.msgpack_restore(received[:size].tobytes())[0]
