"""Writes and reads one checkpoint by Orbax.

Orbax gets only local paths that it cannot take for patterns. A checkpoint that lies in a bucket,
or under a name with a [, passes through the system's temporary folder.
"""

import contextlib
import errno
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from spma_jax.system import files
from spma_jax.system.errors import DamagedError

_DRAFTS = ".drafts"
# Errors of the system that damage can cause. Others, such as a denied read, say nothing of it.
_SIGNS_OF_DAMAGE = (None, errno.ENOENT, errno.EISDIR, errno.ENOTDIR)


def write(folder: Path, step: int, arrays: dict[str, Any], position: dict[str, Any]) -> None:
    import orbax.checkpoint as ocp  # It is slow to load, and no first step needs it.

    items = {"arrays": ocp.args.StandardSave(arrays), "position": ocp.args.JsonSave(position)}
    try:
        with _drafts(folder) as drafts:
            with _manager(drafts) as manager:
                manager.save(step, args=ocp.args.Composite(**items))
            files.move(drafts / str(step), folder / str(step))
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
        cause = os.strerror(code) if (code := _errno(error)) else error
        raise OSError(f"cannot save a checkpoint in {folder}: {cause}") from error


def read(folder: Path, step: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the arrays and the position."""
    import orbax.checkpoint as ocp
    from etils import epath

    # No manager, which would also read the other steps, and fail if one of those is damaged.
    alone = ocp.options.MultiprocessingOptions(active_processes={0})
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
    with contextlib.closing(handler), contextlib.ExitStack() as stack:
        source = folder / str(step)
        if not _suits_orbax(folder):
            files.copy(source, source := stack.enter_context(_drafts(folder)) / source.name)
        arrays, arguments = epath.Path(source.absolute() / "arrays"), ocp.args.StandardRestore()
        try:
            position = dict(json.loads((source / "position" / "metadata").read_bytes()))
            return dict(handler.restore(arrays, args=arguments)), position
        except MemoryError:
            raise
        except Exception as error:  # Orbax and TensorStore raise many kinds for a damaged file.
            if (code := _errno(error)) not in _SIGNS_OF_DAMAGE:
                raise OSError(
                    f"cannot read {folder / str(step)}: {os.strerror(code or 0)}"
                ) from error
            cause = f"{type(error).__name__}: {str(error)[:100]}"
            raise DamagedError(
                f"the checkpoint {folder / str(step)} is damaged or incomplete ({cause})"
            ) from error


def _suits_orbax(folder: Path) -> bool:
    return not files.is_remote(folder) and not set(folder.absolute().as_posix()) & set("[\\")


@contextlib.contextmanager
def _drafts(folder: Path) -> Iterator[Path]:
    """An empty folder, if possible on the same disk, so that a checkpoint appears at once."""
    drafts = folder / _DRAFTS if _suits_orbax(folder) else Path(tempfile.mkdtemp())
    files.remove(drafts)  # A killed process may have left some.
    drafts.mkdir(parents=True)
    try:
        yield drafts
    finally:
        with contextlib.suppress(OSError):
            files.remove(drafts)


def _errno(error: BaseException | None) -> int | None:
    """The system's code for the error or its cause. TensorStore has it only in its text."""
    if error is None:
        return None
    found = re.search(r"os_error_code='(\d+)'|OS error (\d+)", str(error))
    own = int(found[1] or found[2]) if found else getattr(error, "errno", None)
    return own or _errno(error.__cause__)


def _manager(folder: Path) -> Any:
    import orbax.checkpoint as ocp

    # Only the leader saves, so Orbax must not wait for other hosts.
    alone = ocp.options.MultiprocessingOptions(active_processes={0})
    options = ocp.CheckpointManagerOptions(
        create=False, enable_async_checkpointing=False, multiprocessing_options=alone
    )
    return ocp.CheckpointManager(folder.absolute(), options=options)
