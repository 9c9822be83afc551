"""Unpacks a .zip or .tar of photos into the user's cache, once."""

import hashlib
import itertools
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path

from spma_jax import files, locks
from spma_jax.config.caches import cache_folder
from spma_jax.errors import UsageError

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_BYTES, MAX_FILES = 200 * 10**9, 5_000_000

_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError)


def unpacked(archive: Path) -> Path:
    """A folder, named as the archive is, with its content."""
    stat = archive.stat()
    state = archive.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    parent = cache_folder("archives") / hashlib.sha256(repr(state).encode()).hexdigest()[:32]
    if (folder := parent / Path(archive.stem).stem).is_dir():
        return folder
    with locks.in_turn(parent / ".lock", f"unpack {archive}"):
        files.remove(draft := parent / ".draft")  # A killed process may have left one.
        try:
            if not folder.is_dir():
                draft.mkdir()
                _extract(archive, draft)
                draft.replace(folder)
        except (*_DAMAGE, OSError, RuntimeError) as error:
            raise UsageError(f"cannot unpack {archive} into {parent}: {error}") from error
        finally:
            files.remove(draft)
    return folder


def _extract(archive: Path, folder: Path) -> None:
    def require_small(sizes: Iterable[int]) -> None:
        # It stops at the limit, since listing a compressed tar means reading all of it.
        for count, size in enumerate(itertools.accumulate(sizes), 1):
            if size > MAX_BYTES or count > MAX_FILES:
                raise UsageError(
                    f"{archive} unpacks to at least {size / 1e9:.0f} GB in {count:,} files, and "
                    f"the limits are {MAX_BYTES / 1e9:.0f} and {MAX_FILES:,}. Unpack it yourself."
                )

    if archive.suffix.lower() == ".zip":
        # Many tools write UTF-8 names without marking them so.
        try:
            zipped = zipfile.ZipFile(archive, metadata_encoding="utf-8")
        except UnicodeDecodeError:
            zipped = zipfile.ZipFile(archive)
        with zipped:
            require_small(member.file_size for member in zipped.infolist())
            zipped.extractall(folder)
    else:
        with tarfile.open(archive) as tarred:
            require_small(member.size for member in tarred)
            tarred.extractall(folder, filter="data")
