"""Files on a disk or in a bucket, written so that a crash or a full disk leaves no half of one.

A bucket stores each file whole, but has no rename, lock or append, and no empty folders.
"""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import cast

from spma_jax.errors import UsageError


def location(name: str | os.PathLike[str]) -> Path:
    """A local path, or one in a bucket that can be read and listed in the same way."""
    if "://" not in (text := os.fspath(name)):
        return Path(os.path.expanduser(text))
    if not text.startswith("gs://"):
        raise UsageError(f"{text} must be a local or mounted folder, or start with gs://")
    if set(text) & set("[*?"):
        raise UsageError(f"{text} must hold no [, * or ?, which a bucket's client expands")
    from etils import epath

    return cast(Path, epath.Path(text))


def is_remote(path: Path) -> bool:
    return "://" in os.fspath(path)


def children(folder: Path) -> list[Path]:
    return sorted(folder.iterdir()) if folder.is_dir() else []


def remove(path: Path) -> None:
    """Deletes a file or a whole folder, if there is one."""
    if not path.is_dir():
        path.unlink(missing_ok=True)
    elif is_remote(path):
        path.rmtree()  # type: ignore[attr-defined]
    else:
        shutil.rmtree(path)


def copy(source: Path, target: Path) -> None:
    """Copies a file or a whole folder, into or out of a bucket too."""
    if not source.is_dir():
        return write_whole(target, source.read_bytes())
    for child in source.iterdir():
        copy(child, target / child.name)


def move(source: Path, target: Path) -> None:
    """Replaces the folder `target`. Only within one disk is it never seen in part."""
    remove(target)
    if is_remote(source) or is_remote(target):
        copy(source, target)
        remove(source)
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(source, target)


def write_whole(path: Path, content: bytes | str) -> None:
    """Text is UTF-8, with escapes for the invalid Unicode that file names can have."""
    write_together({path: content})


def write_together(contents: Mapping[Path, bytes | str]) -> None:
    """On a disk, replaces none of the files until all are written."""
    drafts: dict[Path, Path] = {}
    try:
        for path, content in contents.items():
            data = content.encode(errors="backslashreplace") if type(content) is str else content
            with writing(path):
                if is_remote(path):
                    path.write_bytes(cast(bytes, data))
                    continue
                path.parent.mkdir(parents=True, exist_ok=True)
                drafts[path] = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:8]}.tmp")
                with drafts[path].open("wb") as file:
                    file.write(cast(bytes, data))
                    file.flush()
                    os.fsync(file.fileno())
        for path, draft in drafts.items():
            with writing(path):
                draft.replace(path)
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()


@contextlib.contextmanager
def writing(path: Path | str, advice: str = "") -> Iterator[None]:
    """Puts the file's name into an error, since that of a full disk has none."""
    try:
        yield
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}{advice}") from error
