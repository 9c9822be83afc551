"""Unpacks a .zip or .tar of photos into the user's cache, once."""

import hashlib
import itertools
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path

from spma_jax.system import caches, files, locks
from spma_jax.system.errors import UsageError

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_BYTES, MAX_FILES = 200 * 10**9, 5_000_000

_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError)
_MARKED_AS_UTF8 = 0x800


def unpacked(archive: Path, *, any_names: bool = False) -> Path:
    """Unpacks the archive into a cached folder of its name, and returns that folder.

    It replaces an older copy. `any_names` accepts folder names in an unknown code page, which may
    come out garbled.
    """
    stat, key = archive.stat(), hashlib.sha256(bytes(archive.resolve())).hexdigest()[:32]
    state = repr((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, any_names))
    parent = caches.entry_folder("archives", key)
    folder, stamp = parent / (Path(archive.stem).stem.strip(".") or "archive"), parent / ".state"
    with locks.in_turn(parent / ".lock", f"unpack {archive}"):
        if folder.is_dir() and stamp.is_file() and stamp.read_bytes() == state.encode():
            return folder
        draft = parent / ".draft"
        for old in (stamp, folder, draft):  # A kill may have left a draft.
            files.remove(old)
        try:
            draft.mkdir()
            _extract(archive, draft, any_names)
            draft.replace(folder)
            files.write_whole(stamp, state)
        except (*_DAMAGE, OSError, RuntimeError, KeyError) as error:  # KeyError: a dangling link
            raise UsageError(f"cannot unpack {archive} into {parent}: {error}") from error
        finally:
            files.remove(draft)
    caches.trim()
    return folder


def _extract(archive: Path, folder: Path, any_names: bool) -> None:
    def require_small(sizes: Iterable[int]) -> None:
        # It stops at the limit, since listing a compressed tar means reading all of it.
        for count, size in enumerate(itertools.accumulate(sizes), 1):
            if size > MAX_BYTES or count > MAX_FILES:
                raise UsageError(
                    f"{archive} unpacks to at least {size / 1e9:.0f} GB in {count:,} files, and "
                    f"the limits are {MAX_BYTES / 1e9:.0f} and {MAX_FILES:,}. Unpack it yourself."
                )

    if archive.suffix.lower() == ".zip":
        with _opened_zip(archive, any_names) as zipped:
            require_small(member.file_size for member in zipped.infolist())
            for member in zipped.infolist():  # Some tools of Windows write its own separator.
                member.filename = member.filename.replace("\\", "/")
                zipped.extract(member, folder)
    else:
        with tarfile.open(archive) as tarred:
            require_small(member.size for member in tarred)
            tarred.extractall(folder, filter="data")


def _opened_zip(archive: Path, any_names: bool) -> zipfile.ZipFile:
    try:  # Many tools write UTF-8 names without marking them so.
        return zipfile.ZipFile(archive, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        zipped = zipfile.ZipFile(archive)
    unmarked = (m.filename for m in zipped.infolist() if not m.flag_bits & _MARKED_AS_UTF8)
    folders = (name.replace("\\", "/").rpartition("/")[0] for name in unmarked)
    name = next((folder for folder in folders if not folder.isascii()), None)
    if name and not any_names:
        zipped.close()
        raise UsageError(
            f"the names in {archive} are not UTF-8, so its classes may be garbled. Unpack it "
            f"yourself. If {name!r} is right, --config.data.labels=distinct accepts it."
        )
    return zipped
