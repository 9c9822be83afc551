"""Writes the files that a user asks for, and replaces only those that the same command wrote.

A hidden receipt beside an output has its digest and its `kind`, which names the command. So a
command can be repeated, while any other file is kept, and so is an output that has been edited.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from spma_jax.system import files, locks
from spma_jax.system.errors import UsageError

_FORMAT_VERSION = 1


def require_writable(path: Path, kind: str) -> str:
    """Checks, before any work, that `write_output` may write there. Returns its `seen`."""
    Receipt(path).require_replaceable(path, kind)
    return digest_of(path)


def write_output(path: Path, content: bytes | str, kind: str, seen: str | None = None) -> None:
    """Writes a file, and replaces one only if it is still as a command of this `kind` wrote it.

    `seen` is what `require_writable` returned. If another command has written the file since, that
    one has won, and this one is refused.
    """
    require_writable(path, kind)
    with Receipt.locked(path, seen) as receipt:
        receipt.write({path: files.encoded(content)}, kind)


def digest_of(path: Path) -> str:
    """Returns the digest of a plain file, or "" for anything else."""
    if not path.is_file() or os.path.islink(path):
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Receipt:
    """The record of which commands wrote the file `main`, and the files that go with it."""

    def __init__(self, main: Path) -> None:
        if not main.name:
            raise UsageError(f"{main} is a folder. Name a file.")
        self._folder, self.path = main.parent, files.hidden_beside(main, "spma_jax")
        self._entries: dict[str, dict[str, list[str]]] = {}  # digests, by kind and file
        # Without a receipt that can be read, every file is kept.
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            record = json.loads(self.path.read_bytes() if self.path.is_file() else b"")
            if record["format_version"] == _FORMAT_VERSION:
                self._entries = {
                    kind: {name: list(digests) for name, digests in written.items()}
                    for kind, written in record["written"].items()
                }

    @classmethod
    @contextlib.contextmanager
    def locked(cls, main: Path, seen: str | None = None) -> Iterator["Receipt"]:
        """Yields the receipt, while other writers wait. `seen` is as for `write_output`."""
        with contextlib.ExitStack() as stack:
            with files.writing(main):
                lock = files.hidden_beside(main, "spma_jax.lock")
                stack.enter_context(locks.in_turn(lock, f"write {main}"))
            if seen is not None and digest_of(main) not in (seen, ""):
                raise UsageError(
                    f"{main} was written by another command while this one ran, and is kept. "
                    "Choose another --output."
                )
            yield cls(main)

    def has(self, path: Path, kind: str) -> bool:
        """Returns True if the file is still as a command of this `kind` wrote it."""
        digests = self._digests(path, kind)
        return bool(digests) and digest_of(path) in digests

    def note(self, path: Path, kind: str, *digests: str) -> None:
        """Records what the file may hold. The next `write` stores that."""
        if any(digests):
            self._entries.setdefault(kind, {})[self._name(path)] = sorted({*digests} - {""})

    def require_replaceable(self, path: Path, kind: str) -> None:
        if not files.is_remote(path):
            files.require_folder_for(path)
        if (path.exists() or os.path.islink(path)) and not self.has(path, kind):
            if self._digests(path, kind):
                cause = f"has changed since `{kind}` wrote it"
            else:
                cause = f"exists, and `{kind}` did not write it"
            raise UsageError(f"{path} {cause}. Move or delete it, or write to another place.")

    def write(
        self, contents: Mapping[Path, bytes], kind: str, stale: Collection[Path] = ()
    ) -> None:
        """Writes all the files or refuses them all, and deletes the `stale` ones that it wrote."""
        for path, content in contents.items():
            before, after = digest_of(path), hashlib.sha256(content).hexdigest()
            if before != after:
                self.require_replaceable(path, kind)
            # Both, since a kill after the receipt is written can leave either.
            self.note(path, kind, before, after)
        record = {"format_version": _FORMAT_VERSION, "written": self._entries}
        files.write_together({self.path: json.dumps(record, indent=1), **contents})
        for path in stale:
            if path not in contents and self.has(path, kind):
                path.unlink()

    def _digests(self, path: Path, kind: str) -> list[str]:
        return self._entries.get(kind, {}).get(self._name(path), [])

    def _name(self, path: Path) -> str:
        return path.relative_to(self._folder).as_posix()
