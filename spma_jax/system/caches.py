"""The user's cache folder, for files that can be rebuilt. It is private, and of limited size."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import NamedTuple

from spma_jax.system.errors import UsageError

KINDS = ("archives", "compiled", "features", "images")

_LIMIT_VARIABLE, _USUAL_GB = "SPMA_JAX_CACHE_GB", 100  # ImageNet-100's images take 60.
_in_use: set[Path] = set()  # by this process


class Entry(NamedTuple):
    """What is cached of one source or one backbone."""

    last_used: float
    path: Path
    size: int  # in bytes


def root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "spma_jax")


def cache_folder(kind: str) -> Path:
    """Returns the folder for one of `KINDS`, inside one that only its owner can enter."""
    with contextlib.suppress(OSError):  # Where it cannot be made, the first write says so.
        root().mkdir(0o700, parents=True, exist_ok=True)
        root().chmod(0o700)
    return root() / kind


def entry_folder(kind: str, name: str) -> Path:
    """Returns an entry's folder, and marks it as just used."""
    folder = cache_folder(kind) / name
    _in_use.add(folder)
    with contextlib.suppress(OSError):
        folder.parent.mkdir(0o700, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        os.utime(folder)
    return folder


def entries(kind: str) -> list[Entry]:
    found = []
    for path in (root() / kind).glob("*"):
        with contextlib.suppress(FileNotFoundError):  # Another process has just deleted it.
            size = sum(file.lstat().st_size for file in (path, *path.rglob("*")))
            found.append(Entry(path.lstat().st_mtime, path, size))
    return found


def limit_bytes() -> float:
    text = os.environ.get(_LIMIT_VARIABLE) or _USUAL_GB
    try:
        return float(text) * 1e9
    except ValueError:
        raise UsageError(f"{_LIMIT_VARIABLE} must be a number, got {text!r}") from None


def trim() -> None:
    """Deletes the least recently used entries above the limit, but none that this process uses."""
    # JAX limits the compiled code itself.
    found = sorted(entry for kind in KINDS if kind != "compiled" for entry in entries(kind))
    excess = sum(entry.size for entry in found) - limit_bytes()
    for entry in found:
        if excess > 0 and entry.path not in _in_use:
            shutil.rmtree(entry.path, ignore_errors=True)
            excess -= entry.size


def clear(kind: str) -> None:
    if (root() / kind).exists():
        shutil.rmtree(root() / kind)
