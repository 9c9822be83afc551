"""Files on a disk or in a bucket, written so that a crash or a full disk leaves no half of one.

A bucket stores each file whole, but has no rename, lock or append, and no empty folders.
"""

import contextlib
import errno
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, cast

import filelock

from spma_jax.system.errors import UsageError

_LONGEST_STEM = 200  # bytes, of the 255 that a name may have
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_SECONDS_OF_A_WRITE = 24 * 3600  # at most; with no flock, only its age shows a draft to be dead


def location(name: str | os.PathLike[str]) -> Path:
    """Returns a local path, or one in a bucket that can be read and listed in the same way."""
    text = os.fspath(name)
    if "://" not in text:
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
    # In a bucket, gcsfuse stores a placeholder for each folder, which is listed as that folder.
    return sorted(set(folder.iterdir()) - {folder}) if folder.is_dir() else []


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
    for child in children(source):
        copy(child, target / child.name)


def move(source: Path, target: Path) -> None:
    """Moves a folder in place of `target`. Only within one disk does it appear all at once."""
    remove(target)
    if is_remote(source) or is_remote(target):
        copy(source, target)
        remove(source)
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(source, target)


def encoded(content: bytes | str) -> bytes:
    """Returns text as UTF-8, with escapes for the invalid Unicode that file names can have."""
    return content.encode(errors="backslashreplace") if isinstance(content, str) else content


def write_whole(path: Path, content: bytes | str) -> None:
    """Writes or replaces one of our own files. For a path that a user names, see `outputs`."""
    write_together({path: content})


def write_together(contents: Mapping[Path, bytes | str]) -> None:
    """Writes the files in order. On a disk, it replaces none until all are written."""
    drafts: dict[Path, Path] = {}
    with contextlib.ExitStack() as stack:
        for path, content in contents.items():
            with writing(path):
                if is_remote(path):
                    path.write_bytes(encoded(content))
                else:
                    mode = path.stat().st_mode & 0o777 if path.is_file() else 0o666
                    drafts[path] = stack.enter_context(_draft(path, content, mode))
        for path, draft in drafts.items():
            with writing(path):
                draft.replace(path)


def require_new(path: Path) -> None:
    """Refuses a local path that exists, or where no file can be made."""
    if os.path.lexists(path):
        raise _exists(path)
    require_folder_for(path)


def require_folder_for(path: Path) -> None:
    """Refuses a local path whose folder cannot be made or written in."""
    folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise UsageError(f"cannot write {path}: {folder} is not a folder that you can write in")


def write_new(path: Path, content: bytes | str, mode: int = 0o666) -> None:
    """Writes a local file that must not exist. Of two writers at once, one is refused.

    The file never has wider permissions than `mode`, even while it is written.
    """
    require_new(path)
    with writing(path), _draft(path, content, mode) as draft:
        try:
            _rename_if_free(draft, path)
        except FileExistsError:
            raise _exists(path) from None


def hidden_beside(path: Path, suffix: str) -> Path:
    """Returns the path of a hidden file that belongs to `path`."""
    name = path.name
    while len(os.fsencode(name)) > _LONGEST_STEM:
        name = name[:-1]
    return path.with_name(f".{name}.{suffix}")


def clear_drafts(path: Path) -> None:
    """Deletes the drafts of a local file that killed writers left. A live writer's is locked."""
    pattern = re.compile(re.escape(hidden_beside(path, "").name) + r"[0-9a-f]{8}\.tmp")
    for draft in path.parent.glob(".*.tmp"):
        if pattern.fullmatch(draft.name):
            with contextlib.suppress(OSError), draft.open("r+b") as file:
                if flock(file) or time.time() - draft.stat().st_mtime > _SECONDS_OF_A_WRITE:
                    draft.unlink()


def flock(file: BinaryIO, *, wait: bool = False) -> bool:
    """Locks a file until it is closed. Returns False if its file system has no such locks.

    Raises:
      BlockingIOError: if another holds the lock, unless it is to `wait`.
    """
    try:
        if not filelock.lock_descriptor(file.fileno(), blocking=wait):
            raise BlockingIOError
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        return False
    return True


def is_at(file: BinaryIO, path: Path) -> bool:
    """Returns False if the open file has since been deleted or replaced."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def _draft(path: Path, content: bytes | str, mode: int) -> Iterator[Path]:
    """Yields a locked, hidden file beside `path` with the content, and deletes it afterwards."""
    path.parent.mkdir(parents=True, exist_ok=True)
    clear_drafts(path)
    while True:
        draft = hidden_beside(path, f"{uuid.uuid4().hex[:8]}.tmp")
        try:
            with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                is_locked = flock(file, wait=True)
                if not is_at(file, draft):  # Another writer cleared it before it was locked.
                    continue
                file.write(encoded(content))
                file.flush()
                os.fsync(file.fileno())
                if not is_locked:
                    file.close()  # Such systems may not rename an open file.
                yield draft
                return
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()


def _rename_if_free(draft: Path, path: Path) -> None:
    try:
        os.link(draft, path)
    except FileExistsError:
        raise
    except OSError:  # FAT and mounted buckets have no hard links.
        path.touch(exist_ok=False)
        draft.replace(path)


def _exists(path: Path) -> UsageError:
    return UsageError(f"{path} exists already. Delete it, or choose another --output.")


@contextlib.contextmanager
def writing(path: Path | str, advice: str = "") -> Iterator[None]:
    """Adds the file's name to an OSError, since that of a full disk names none."""
    try:
        yield
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}{advice}") from error


@contextlib.contextmanager
def bucket_errors() -> Iterator[None]:
    """Turns the errors of a bucket's client into OSError, as a disk's are."""
    try:
        yield
    except Exception as error:
        if type(error).__module__.startswith(("gcsfs", "google.auth", "aiohttp")):
            raise OSError(f"the bucket gave {type(error).__name__}: {error}") from error
        raise
