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
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from spma_jax.system import files
from spma_jax.system.errors import DamagedError

_DRAFTS = ".drafts"
_SECONDS_TO_SETTLE = 0.5
# Errors of the system that damage can cause. Others, such as a denied read, say nothing of it.
_SIGNS_OF_DAMAGE = (errno.ENOENT, errno.EISDIR, errno.ENOTDIR)


def write(folder: Path, step: int, arrays: dict[str, Any], position: dict[str, Any]) -> None:
    """Writes the checkpoint `folder/step`. On a disk, it appears whole or not at all."""
    import orbax.checkpoint as ocp  # It is slow to load, and no first step needs it.

    # Only the leader saves, so Orbax must not wait for other hosts.
    alone = ocp.options.MultiprocessingOptions(active_processes={0})
    options = ocp.CheckpointManagerOptions(
        create=False, enable_async_checkpointing=False, multiprocessing_options=alone
    )
    items = {"arrays": ocp.args.StandardSave(arrays), "position": ocp.args.JsonSave(position)}
    try:
        with _drafts(folder) as drafts:
            with ocp.CheckpointManager(drafts.absolute(), options=options) as manager:
                manager.save(step, args=ocp.args.Composite(**items))
            files.move(drafts / str(step), folder / str(step))
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
        code = _errno(error)
        cause = os.strerror(code) if code else error
        raise OSError(f"cannot save a checkpoint in {folder}: {cause}") from error


def read(folder: Path, step: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the arrays and the position."""
    import orbax.checkpoint as ocp
    from etils import epath

    # No manager, which would also read the other steps, and fail if one of those is damaged.
    alone = ocp.options.MultiprocessingOptions(active_processes={0})
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
    source = checkpoint = folder / str(step)
    with contextlib.closing(handler), contextlib.ExitStack() as stack:
        if not _suits_orbax(folder):
            source = stack.enter_context(_drafts(folder)) / str(step)
            files.copy(checkpoint, source)
        arrays, arguments = epath.Path(source.absolute() / "arrays"), ocp.args.StandardRestore()
        try:
            position = dict(json.loads((source / "position" / "metadata").read_bytes()))
            return dict(handler.restore(arrays, args=arguments)), position
        except MemoryError:
            raise
        except Exception as error:  # Orbax and TensorStore raise many kinds for a damaged file.
            code = _errno(error)
            if code and code not in _SIGNS_OF_DAMAGE:
                raise OSError(f"cannot read {checkpoint}: {os.strerror(code)}") from error
            cause = f"{type(error).__name__}: {str(error)[:100]}"
            raise DamagedError(
                f"the checkpoint {checkpoint} is damaged or incomplete ({cause})"
            ) from error


def _suits_orbax(folder: Path) -> bool:
    return not files.is_remote(folder) and not set(folder.absolute().as_posix()) & set("[\\")


@contextlib.contextmanager
def _drafts(folder: Path) -> Iterator[Path]:
    """Yields an empty folder and deletes it afterwards. If possible, it is inside `folder`."""
    drafts = folder / _DRAFTS if _suits_orbax(folder) else Path(tempfile.mkdtemp())
    files.remove(drafts)  # A killed process may have left some.
    drafts.mkdir(parents=True)
    try:
        yield drafts
    except (OSError, ValueError):
        time.sleep(_SECONDS_TO_SETTLE)  # TensorStore's other writes go on, and make folders anew.
        raise
    finally:
        with contextlib.suppress(OSError):
            files.remove(drafts)


def _errno(error: BaseException | None) -> int | None:
    """Returns the errno of the error or its cause. TensorStore gives it only in its text."""
    if error is None:
        return None
    found = re.search(r"os_error_code='(\d+)'|OS error (\d+)", str(error))
    own = int(found[1] or found[2]) if found else getattr(error, "errno", None)
    return own or _errno(error.__cause__)
