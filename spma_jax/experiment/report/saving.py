"""Saves a report in a folder that may also hold a user's own files."""

import logging
from collections.abc import Collection, Mapping
from pathlib import Path

from spma_jax.system import files
from spma_jax.system.outputs import Receipt, digest_of

logger = logging.getLogger(__name__)

PAGE = "report.html"

_KIND = "report"
# Format 1 wrote no receipts, so nothing says whether the files of its reports have been edited.
_UNCHECKED, _KEPT_IN = "unchecked", "earlier_report"
_TITLE = b": spma_jax report</title>"
_SIGNATURE_BYTES = 8


def require_page_writable(folder: Path) -> str:
    """Refuses a folder whose report.html must be kept. Returns a value for `save`'s `seen`."""
    page = folder / PAGE
    receipt = Receipt(page)
    if not _has_unchecked_report(receipt, [page]):
        receipt.require_replaceable(page, _KIND)
    return digest_of(page)


def save(
    folder: Path,
    contents: Mapping[Path, bytes | str],
    possible: Collection[Path],
    stale: Collection[Path],
    seen: str | None,
) -> None:
    """Writes all of a report's files, or refuses them all.

    Args:
      folder: holds all the paths.
      contents: the files.
      possible: every path that an earlier report could have written.
      stale: paths to delete, if they are still as an earlier report wrote them.
      seen: as for `outputs.write_output`.
    """
    new = {path: files.encoded(content) for path, content in contents.items()}
    with Receipt.locked(folder / PAGE, seen) as receipt:
        if _has_unchecked_report(receipt, [path for path in new if path.name == PAGE]):
            for path in {*possible, *new}:
                receipt.note(path, _UNCHECKED, digest_of(path))
        copies = {}
        for path, content in new.items():
            if receipt.has(path, _UNCHECKED) and _is_other_version(path, content):
                digest = digest_of(path)
                name = f"{path.stem}-{digest[:8]}{path.suffix}"
                copies[folder / _KEPT_IN / name] = path.read_bytes()
                receipt.note(path, _KIND, digest)
        receipt.write(copies | new, _KIND, stale)
    if copies:
        logger.info(f"The files of a report with no receipt are kept in {folder / _KEPT_IN}")


def _has_unchecked_report(receipt: Receipt, pages: list[Path]) -> bool:
    found = (page for page in pages if digest_of(page))
    return not receipt.path.exists() and any(_TITLE in page.read_bytes() for page in found)


def _is_other_version(path: Path, content: bytes) -> bool:
    """Returns True if the file differs from `content`, but begins as that table or figure does."""
    old = path.read_bytes()
    return old != content and old.startswith(content[:_SIGNATURE_BYTES])
