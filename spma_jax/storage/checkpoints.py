"""The checkpoints of one phase: a folder for each step. They are tied to no device."""

import hashlib
import json
import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from spma_jax.data.learned import Learned
from spma_jax.networks.frozen import frozen_in, with_frozen, without_frozen
from spma_jax.storage import orbax_files
from spma_jax.storage.format2 import upgraded
from spma_jax.storage.records import FORMAT_VERSION, Json, require_known_format
from spma_jax.system import files, hosts
from spma_jax.system.errors import DamagedError, UsageError
from spma_jax.system.trees import Arrays, Tree, from_named_arrays, named_arrays

logger = logging.getLogger(__name__)


REBUILD = "Repeat the train command, which rebuilds it."

_FROZEN = "checkpoints/frozen-backbone"


@dataclass(frozen=True)
class Checkpoint:
    step: int
    seconds: float  # spent on the phase so far, over all launches
    arrays: Arrays  # by their path in the saved pytree
    notes: Json  # JSON that must be saved together with the arrays
    version: int = FORMAT_VERSION  # in which it was written

    def as_tree(self, like: Tree) -> Tree:
        """Returns the saved arrays in the structure of `like`, and with its frozen backbone."""
        try:
            return with_frozen(
                from_named_arrays(self.arrays, without_frozen(like)), frozen_in(like)
            )
        except KeyError as name:
            raise UsageError(f"a checkpoint lacks {name}, so other code wrote it") from None


def save(
    folder: Path,
    step: int,
    tree: object,
    seconds: float = 0.0,
    notes: Json | None = None,
    learned: Learned | None = None,
) -> None:
    """Writes a checkpoint, and only then deletes all but the one before it."""
    arrays = named_arrays(without_frozen(tree)) | (learned.as_arrays() if learned else {})
    position = dict(format_version=FORMAT_VERSION, step=step, seconds=seconds, notes=notes or {})

    def write() -> None:
        orbax_files.write(folder, step, arrays, position | {"digest": checksum(arrays, position)})
        for old in _steps(folder)[2:]:
            files.remove(folder / str(old))

    hosts.from_leader(write)


def latest(folder: Path) -> Checkpoint | None:
    """Returns the newest checkpoint, or None. It changes nothing, and refuses a damaged one."""
    found = hosts.from_leader(lambda: next((_read(folder, step) for step in _steps(folder)), None))
    return found and Checkpoint(**found)


def latest_intact(folder: Path, origin: str | None = None) -> Checkpoint | None:
    """Returns the newest intact checkpoint, and sets damaged ones aside. Hold the workdir's lock.

    `origin` names the weights that the phase started from. If an earlier phase was rebuilt with
    other rounding, the checkpoints that noted another origin are of no use, and are deleted.
    """

    def read() -> Json | None:
        for step in _steps(folder):
            try:
                found = _read(folder, step)
            except DamagedError as error:
                logger.warning(f"{error}. It is set aside, and its work is done again.")
                files.move(folder / str(step), folder / f"{step}.damaged")
                continue
            # Earlier formats took the origin of other names.
            if origin is None or found["version"] < 3 or found["notes"]["origin"] == origin:
                return found
            files.remove(folder / str(step))
        return None

    found = hosts.from_leader(read)
    return found and Checkpoint(**found)


def exists(folder: Path) -> bool:
    return hosts.from_leader(folder.exists)


def task_folder(last: Path, number: int) -> Path:
    """Returns where `keep_tasks` keeps an earlier model, given the folder of the last."""
    return last.with_name(f"{last.name}-after{number}")


def is_lost(folder: Path) -> bool:
    """Returns True if a checkpoint was saved there, and none is intact now."""
    return exists(folder) and not latest_intact(folder)


def save_frozen(workdir: Path, tree: object) -> None:
    """Writes the workdir's one copy of a frozen backbone, for exporting, unless it is there."""
    if not latest_intact(workdir / _FROZEN):
        # Orbax saves no empty tree, and a user's backbone may have no weights.
        save(workdir / _FROZEN, 0, named_arrays(tree) | {"placeholder": np.zeros(1)})


def frozen_arrays(workdir: Path) -> Arrays:
    if not (saved := latest(workdir / _FROZEN)):
        raise UsageError(f"{workdir / _FROZEN} is missing. {REBUILD}")
    return {name: array for name, array in saved.arrays.items() if name != "placeholder"}


def delete(folder: Path) -> None:
    if hosts.is_leader() and folder.exists():
        files.remove(folder)


def _steps(folder: Path) -> list[int]:
    """Returns the saved steps, newest first."""
    names = (path.name for path in files.children(folder))
    return sorted((int(name) for name in names if name.isdecimal()), reverse=True)


def _read(folder: Path, step: int) -> Json:
    arrays, position = orbax_files.read(folder, step)
    if isinstance(position.get("format_version"), int):
        require_known_format(position, folder)
    digest = position.pop("digest", None)  # Older checkpoints have none.
    has_all_fields = position.keys() == {"format_version", "step", "seconds", "notes"}
    if not has_all_fields or digest not in (None, checksum(arrays, position)):
        raise DamagedError(f"the checkpoint {folder / str(step)} is damaged: its checksum is wrong")
    version = position.pop("format_version")
    return position | dict(
        step=step, arrays=upgraded(arrays) if version < 3 else arrays, version=version
    )


def checksum(arrays: Arrays, record: object = None) -> str:
    digest = hashlib.sha256(json.dumps(json.loads(json.dumps(record)), sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        # Orbax may give a scalar back in another type.
        values = np.ascontiguousarray(array, None if np.ndim(array) else np.float64)
        digest.update(f"{name} {values.shape} {values.dtype}".encode())
        digest.update(values.view(np.uint8).data)
    return digest.hexdigest()


def origin_of(params: object) -> str:
    return hosts.from_leader(lambda: checksum(named_arrays(params)))
