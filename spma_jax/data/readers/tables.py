"""Reads a table of image paths and labels, as Kaggle, labelling tools and spreadsheets write it."""

import logging
import os
import re
import urllib.parse
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from spma_jax.data.readers.cells import Cells, train_and_test
from spma_jax.data.readers.layouts import TEST_WORDS, TRAIN_WORDS, ByClass, Layout
from spma_jax.data.readers.listing import Finder, composed, is_image, subfolders
from spma_jax.system.errors import UsageError

logger = logging.getLogger(__name__)

_METADATA = ("metadata.csv", "metadata.jsonl")
_ROLES = ("path", "label")


def read_metadata(root: Path) -> Layout | None:
    """Returns the layout that a folder's metadata files give, or None if they have no labels."""
    if table := _metadata_in(root):
        layout = read_table(table)
        named = sum(len(paths) for split in layout if split for paths in split.values())
        if (unnamed := len(Finder().images(root)) - named) > 0:
            logger.warning(f"{root}: skipped {unnamed} images that {table.name} does not name")
        return layout
    folders = subfolders(root)
    if len(folders) == 1 and not any(map(is_image, root.iterdir())):  # as an archive unpacks
        return read_metadata(folders[0])
    splits = {f.name.lower(): f for f in folders if f.name.lower() in (*TRAIN_WORDS, *TEST_WORDS)}
    layouts = {name: read_metadata(folder) for name, folder in splits.items()}
    if not any(layouts.values()):
        return None
    if bare := [splits[name] for name, layout in layouts.items() if not layout]:
        raise UsageError(
            f"{bare[0]} has no metadata file with labels, but another split has. Give every split "
            "one, or none."
        )
    by_split = {name: layout.train for name, layout in layouts.items() if layout}
    return Layout(*train_and_test(root, by_split))


def _metadata_in(folder: Path) -> Path | None:
    tables = (folder / name for name in _METADATA if (folder / name).is_file())
    # One with only captions or the like leaves the classes to the folders.
    for table in tables:
        if Cells.read(table, _ROLES).has("label"):
            return table
    return None


def read_table(table: Path) -> Layout:
    cells = Cells.read(table, _ROLES)
    if not cells.rows:
        raise UsageError(f"{table} needs a row of headings, and one for each image")
    files, seen = _Files(table), set()
    splits: dict[str, ByClass] = {}
    for row, name, label, split in zip(cells.rows, *cells.columns(*_ROLES, "split"), strict=True):
        if not (name and label and split):
            raise UsageError(
                f"{table} has a row with an empty cell: {row}. Fill it in, or leave the row out."
            )
        if (path := files.find(name)) in seen:
            raise UsageError(f"{table} names {name} twice. An image can have only one class.")
        seen.add(path)
        splits.setdefault(split.lower(), {}).setdefault(composed(label), []).append(path)
    return Layout(*train_and_test(table, splits))


class _Files:
    """Finds a file by its path from the table, or else by a name that only one image there has."""

    def __init__(self, table: Path) -> None:
        self._table = table
        self._by_name: dict[str, list[Path]] = {}

    def find(self, name: str) -> Path:
        folder = self._table.parent
        for spelling in _spellings(name.replace("\\", "/")):
            # Unlike `is_file`, it takes a name of any length.
            if os.path.isfile(folder / spelling):
                return folder / spelling
            found = self._matches(PurePosixPath(composed(spelling)))
            if len(found) > 1:
                raise UsageError(
                    f"{self._table} names {name}, which could be {found[0]} or {found[1]}"
                )
            if found:
                return found[0]
        raise UsageError(
            f"{self._table} names {name}, not found in {folder}. Paths start at the table's folder."
        )

    def _matches(self, given: PurePosixPath) -> list[Path]:
        folder = self._table.parent
        if not self._by_name:
            for path in Finder().images(folder):
                for key in {path.name, path.stem}:
                    self._by_name.setdefault(composed(key), []).append(path)

        def agrees(path: Path) -> bool:
            """Returns True if the folders that both paths name are equal, from the file upwards."""
            own = map(composed, path.parent.relative_to(folder).parts[::-1])
            return all(map(str.__eq__, given.parent.parts[::-1], own))

        return list(filter(agrees, self._by_name.get(given.name, [])))


def _spellings(name: str) -> Iterator[str]:
    """Yields the paths that a cell may stand for, the most literal first."""
    yield from dict.fromkeys((name, composed(name)))
    # Label Studio exports the address under which it serves the file.
    if served := re.search(r"/data/(?:local-files/\?d=|upload/(?:\d+/)?[0-9a-f]{8}-)(.+)", name):
        yield urllib.parse.unquote(served[1])
