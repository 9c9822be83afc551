"""Orbax checkpoints of one phase. They hold NumPy arrays, and so are tied to no device."""

import hashlib
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from spma_jax.errors import UsageError
from spma_jax.models.frozen import frozen_in, with_frozen, without_frozen
from spma_jax.training import hosts
from spma_jax.training.storage import FORMAT_VERSION, require_known_format

Tree = TypeVar("Tree")

_FROZEN = "checkpoints/frozen-backbone"


@dataclass(frozen=True)
class Checkpoint:
    step: int
    seconds: float  # spent on the phase so far, over all launches
    arrays: dict[str, Any]  # by their path in the saved pytree
    notes: dict[str, Any]  # JSON that must be saved together with the arrays

    def as_tree(self, like: Tree) -> Tree:
        """Returns the saved arrays in the structure of `like`, and with its frozen backbone."""
        try:
            saved = without_frozen(like)
            saved = jax.tree.map_with_path(lambda path, _: self.arrays[array_name(path)], saved)
            return with_frozen(saved, frozen_in(like))
        except KeyError as name:
            raise UsageError(f"a checkpoint lacks {name}, so other code wrote it") from None


def save(
    folder: Path, step: int, tree: Any, seconds: float = 0.0, notes: dict[str, Any] | None = None
) -> None:
    """Writes a checkpoint atomically, and only then deletes the one before it."""
    arrays = named_arrays(without_frozen(tree))
    position = dict(format_version=FORMAT_VERSION, step=step, seconds=seconds, notes=notes or {})
    hosts.from_leader(lambda: _write(folder, arrays, position | {"checksum": _checksum(arrays)}))


def latest(folder: Path) -> Checkpoint | None:
    """Returns the newest complete checkpoint, or None."""
    found = hosts.from_leader(lambda: _read(folder))
    return found and Checkpoint(**found)


def task_folder(last: Path, number: int) -> Path:
    """Where `keep_tasks` keeps an earlier model, given the folder of the last."""
    return last.with_name(f"{last.name}-after{number}")


def save_frozen(workdir: Path, tree: Any) -> None:
    """Writes the workdir's one copy of a frozen backbone, for exporting, unless it is there."""
    if not hosts.from_leader(lambda: (workdir / _FROZEN / "0").is_dir()):
        # Orbax saves no empty tree, and a user's backbone may have no weights.
        save(workdir / _FROZEN, 0, named_arrays(tree) | {"placeholder": np.zeros(1)})


def frozen_arrays(workdir: Path) -> dict[str, Any]:
    if not (saved := latest(workdir / _FROZEN)):
        raise UsageError(f"{workdir / _FROZEN} is missing. Repeat the train command to restore it.")
    return {name: array for name, array in saved.arrays.items() if name != "placeholder"}


def delete(folder: Path) -> None:
    if hosts.is_leader() and folder.exists():
        shutil.rmtree(folder)


def _write(folder: Path, arrays: dict[str, Any], position: dict[str, Any]) -> None:
    import orbax.checkpoint as ocp  # It is slow to load, and no first step needs it.

    items = {"arrays": ocp.args.StandardSave(arrays), "position": ocp.args.JsonSave(position)}
    try:
        with _manager(folder) as manager:
            manager.save(position["step"], args=ocp.args.Composite(**items))
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
        raise OSError(f"cannot save a checkpoint in {folder}: {str(error)[:200]}") from error


def _read(folder: Path) -> dict[str, Any] | None:
    if not folder.exists():
        return None
    import orbax.checkpoint as ocp

    try:
        with _manager(folder) as manager:
            if (step := manager.latest_step()) is None:
                return None
            items = {"arrays": ocp.args.StandardRestore(), "position": ocp.args.JsonRestore()}
            restored = manager.restore(step, args=ocp.args.Composite(**items))
        # Older checkpoints have none.
        if restored["position"].get("checksum") not in (None, _checksum(restored["arrays"])):
            raise ValueError("its checksum is wrong")
    except MemoryError:
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds for a damaged file.
        raise UsageError(
            f"the checkpoint in {folder} is damaged ({type(error).__name__}: {str(error)[:200]}). "
            "Put back a copy, or delete its seed's whole folder, since later phases build on it."
        ) from error
    position = restored["position"]
    require_known_format(position, folder)
    notes = position["notes"]
    return dict(step=step, seconds=position["seconds"], arrays=restored["arrays"], notes=notes)


def _checksum(arrays: dict[str, Any]) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        # Orbax may give a scalar back in another type.
        values = np.ascontiguousarray(array, None if np.ndim(array) else np.float64)
        digest.update(name.encode())
        digest.update(values.view(np.uint8).data)
    return digest.hexdigest()


def _manager(folder: Path) -> Any:
    import orbax.checkpoint as ocp

    # Only the leader saves, so Orbax must not wait for other hosts. It then creates no folder.
    alone = ocp.options.MultiprocessingOptions(active_processes={0})
    folder.mkdir(parents=True, exist_ok=True)
    options = ocp.CheckpointManagerOptions(
        max_to_keep=1,
        create=False,
        cleanup_tmp_directories=True,
        enable_async_checkpointing=False,
        multiprocessing_options=alone,
    )
    return ocp.CheckpointManager(folder.absolute(), options=options)


def named_arrays(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(jax.device_get(tree))
    return {array_name(path): leaf for path, leaf in leaves}


def array_name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
