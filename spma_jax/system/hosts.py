"""Keeps the processes of one run in step. With one process, each function is a plain call.

Only the leader, process 0, touches the workdir, so hosts need no shared disk. Every process must
call these functions in the same order.
"""

import atexit
import contextlib
import ipaddress
import logging
import os
import socket
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from flax import serialization
from jax.experimental import multihost_utils

from spma_jax.system import interrupts
from spma_jax.system.errors import DivergedError, Interrupted, UsageError

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_SMALL_PIECE, _LARGE_PIECE = 2**16, 2**22
_SECONDS_TO_JOIN = 300
_BIND_VARIABLE = "JAX_COORDINATOR_BIND_ADDRESS"


class _SharedUsageError(UsageError):
    """Raised on every host at once."""


class _SharedOSError(OSError):
    """Raised on every host at once."""


# The ways in which an action can fail on one host, and what all hosts then raise.
_SHARED = {Interrupted: Interrupted, UsageError: _SharedUsageError, OSError: _SharedOSError}


def join(
    coordinator: str | None, num_processes: int | None, process_id: int | None, cluster: str | None
) -> None:
    """Connects to the other processes. It looks for a cluster only if one is named."""
    if jax.distributed.is_initialized():
        return
    # JAX's own handler would take SIGTERM from `Interrupts`.
    jax.config.update("jax_enable_preemption_service", False)
    devices = _slurm_devices() if cluster == "slurm" else None
    try:
        if cluster and (coordinator is None or process_id is None):
            coordinator, process_id = _detected(cluster, coordinator, process_id)
        bind_address = os.environ.get(_BIND_VARIABLE) or None
        if coordinator and process_id == 0 and not bind_address:
            _require_own_address(coordinator)
            bind_address = coordinator
        jax.distributed.initialize(
            *(coordinator, num_processes, process_id, devices),
            cluster_detection_method=cluster or "deactivate",
            initialization_timeout=_SECONDS_TO_JOIN,
            coordinator_bind_address=bind_address,
        )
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


def _slurm_devices() -> list[int] | None:
    """Returns the GPUs of a Slurm task that sees only its own, or None to let JAX choose."""
    # JAX picks by the task's number on its node, but such a task's GPUs are numbered from 0.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    is_bound = os.environ.get("SLURM_GPUS_PER_TASK") or (visible[0] and len(visible) == 1)
    if is_bound and "JAX_LOCAL_DEVICE_IDS" not in os.environ:
        return list(range(len(visible)))
    return None


def _detected(
    cluster: str, coordinator: str | None, process_id: int | None
) -> tuple[str | None, int | None]:
    """Returns the coordinator's address and this process's number, as the cluster has them."""
    # JAX has no public way to tell the address before it listens on every interface.
    from jax._src.clusters import ClusterEnv

    coordinator = coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS")
    found = ClusterEnv.auto_detect_unset_distributed_params(
        coordinator, None, process_id, None, cluster, _SECONDS_TO_JOIN
    )
    return found[0], found[2]


def _require_own_address(address: str) -> None:
    """Raises ValueError unless this host can listen on HOST:PORT. XLA would crash instead."""
    host, _, port = address.rpartition(":")
    host = host.strip("[]")
    try:
        family, *_, place = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(place, family=family).close()
    except OSError as error:
        raise ValueError(
            f"process 0 cannot listen on {address} ({error}). Give a free port, and a name or "
            f"address of its own host. Behind a NAT, set {_BIND_VARIABLE} to its inner HOST:PORT."
        ) from error
    # Debian gives a host's own name such an address.
    if ipaddress.ip_address(place[0]).is_loopback and host not in (place[0], "localhost"):
        logger.warning(
            f"{host} is {place[0]} on this host, so only its own processes can join. For those of "
            "other hosts, give --coordinator its address on the network."
        )


@contextlib.contextmanager
def leaving_after_a_lone_fault(exit_code: int) -> Iterator[None]:
    """After an error on this host alone, exits without JAX's wait for others, which would hang."""
    try:
        yield
    except (_SharedUsageError, _SharedOSError, DivergedError):
        raise
    except Exception:
        if count() > 1:
            atexit.register(os._exit, exit_code)
        raise


def count() -> int:
    """Returns the number of processes. With one, it starts no accelerator to find out."""
    return jax.process_count() if jax.distributed.is_initialized() else 1


def is_leader() -> bool:
    return count() == 1 or jax.process_index() == 0


def any_of(flag: bool) -> bool:
    """Returns True if `flag` is true on any host."""
    if count() == 1:
        return flag
    return bool(multihost_utils.process_allgather(np.array(flag)).any())


def on_all(action: Callable[[], Result]) -> Result:
    """Runs `action` on every host. If it fails on one, all raise, so that none waits for ever.

    A signal can stop the action at any point, so it must not itself talk to the other hosts.
    """
    if count() == 1:
        return action()
    failure = None
    try:
        with interrupts.working_alone():
            result = action()
    except tuple(_SHARED) as error:
        index = next(index for index, kind in enumerate(_SHARED) if isinstance(error, kind))
        failure = [index, str(error)]
    failed = multihost_utils.process_allgather(np.array(failure is not None))
    if failed.any():
        source = int(failed.argmax())
        index, message = _broadcast(failure, source)
        raise list(_SHARED.values())[index](f"process {source}: {message}")
    return result


def from_leader(action: Callable[[], object]) -> Any:
    """Runs `action` on the leader, and gives all hosts its result: JSON values, with arrays."""
    if count() == 1:
        return action()
    return _broadcast(on_all(action if is_leader() else lambda: None), 0)


def _broadcast(value: object, source: int) -> Any:
    """Returns, on every host, the value that process `source` gave."""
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
