"""Finds the image files under a folder."""

import collections
import logging
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from spma_jax.data.readers.photos import SUFFIXES

logger = logging.getLogger(__name__)

_LEFT_BY_SYSTEMS = {"__MACOSX", "@eaDir", "lost+found", "$RECYCLE.BIN", "System Volume Information"}


def composed(name: str) -> str:
    """Normalises accents to NFC, since macOS encodes them differently from Linux and Windows."""
    return unicodedata.normalize("NFC", name)


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not _is_hidden(path)


def subfolders(folder: Path) -> list[Path]:
    return _in_order(path for path in folder.iterdir() if path.is_dir() and not _is_hidden(path))


class Finder:
    """Lists images and counts skipped files. Unreadable folders go in `failures`, if given."""

    def __init__(self, failures: list[str] | None = None) -> None:
        self._failures = failures
        self._passed_over: collections.Counter[str] = collections.Counter()

    def images(self, folder: Path, _above: frozenset[Path] = frozenset()) -> list[Path]:
        """Returns the images under `folder` at any depth, sorted by name."""
        if (real := folder.resolve()) in _above:  # a link to a folder above
            return []
        found = []
        try:
            entries = _in_order(folder.iterdir())
        except OSError as error:
            if self._failures is None:
                raise
            self._failures.append(str(error))
            return []
        for path in entries:
            if _is_hidden(path):
                self._passed_over["hidden"] += 1
            elif path.is_dir():
                found += self.images(path, _above | {real})
            elif is_image(path):
                found.append(path)
            else:
                self._pass_over(path)
        return found

    def class_folders(self, folder: Path) -> list[Path]:
        for path in folder.iterdir():
            if _is_hidden(path):
                self._passed_over["hidden"] += 1
            elif not path.is_dir():
                self._pass_over(path, "outside any class")
        return subfolders(folder)

    def report(self, origin: Path) -> None:
        if counts := self._passed_over:
            kinds = ", ".join(f"{count} {kind}" for kind, count in counts.most_common(8))
            logger.warning(f"{origin}: skipped {counts.total()} files ({kinds})")

    def _pass_over(self, path: Path, reason: str = "") -> None:
        self._passed_over[reason or path.suffix.lower() or "without a suffix"] += 1


def _is_hidden(path: Path) -> bool:
    return path.name.startswith(".") or path.name in _LEFT_BY_SYSTEMS


def _in_order(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: composed(path.name))
