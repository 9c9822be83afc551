"""Reads a table of image paths and labels, as Kaggle, labelling tools and spreadsheets write it."""

import csv
import io
import json
import logging
import os
import re
import urllib.parse
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from spma_jax.data.readers.layouts import TEST_WORDS, TRAIN_WORDS, ByClass, Layout
from spma_jax.data.readers.listing import Finder, composed, is_image, subfolders
from spma_jax.system.errors import UsageError

logger = logging.getLogger(__name__)

# The headings of each column, in lower case and without separators. Later groups count only if
# no earlier one is there.
_HEADINGS = {
    "path": (
        "path paths filepath filepaths imagepath file filename image imagename img",
        "imageid id",
    ),
    "label": ("label labels class classname category species breed target choice",),
    "split": ("split set subset partition",),
}


_METADATA = ("metadata.csv", "metadata.jsonl")
_MOST_TITLE_LINES = 20


def read_metadata(root: Path) -> Layout | None:
    """Returns the layout that a folder's metadata files give, or None if they have no labels."""
    if table := _metadata_in(root):
        layout = read_table(table)
        named = sum(len(paths) for split in layout if split for paths in split.values())
        if (unnamed := len(Finder().images(root)) - named) > 0:
            logger.warning(f"{root}: passed over {unnamed} images that {table.name} does not name")
        return layout
    folders = subfolders(root)
    if len(folders) == 1 and not any(map(is_image, root.iterdir())):  # as an archive unpacks
        return read_metadata(folders[0])
    splits = {f.name.lower(): f for f in folders if f.name.lower() in (*TRAIN_WORDS, *TEST_WORDS)}
    layouts = {name: read_metadata(folder) for name, folder in splits.items()}
    if not any(layouts.values()):
        return None
    if bare := [splits[name] for name, layout in layouts.items() if not layout]:
        raise UsageError(f"{bare[0]} has no metadata file with labels, but another split has")
    return _layout(root, {name: layout.train for name, layout in layouts.items() if layout})


def _metadata_in(folder: Path) -> Path | None:
    tables = (folder / name for name in _METADATA if (folder / name).is_file())
    # One with only captions or the like leaves the classes to the folders.
    for table in tables:
        if any(_matching_columns(headings, "label") for headings in _rows(table)[:1]):
            return table
    return None


def read_table(table: Path) -> Layout:
    rows = _rows(table)
    if len(rows) < 2:
        raise UsageError(f"{table} needs a row of headings, and one for each image")
    columns = [_column(table, rows[0], role) for role in _HEADINGS]
    if unread := [heading for at, heading in enumerate(rows[0]) if heading and at not in columns]:
        logger.info(f"{table}: passed over the columns {unread}")
    files, seen = _Files(table), set()
    splits: dict[str, ByClass] = {}
    for row in rows[1:]:
        name, label, split = (row[at] if at is not None and at < len(row) else "" for at in columns)
        if not (name and label) or (columns[2] is not None and not split):
            raise UsageError(f"{table} has a row with an empty cell: {row}")
        if (path := files.find(name)) in seen:
            raise UsageError(f"{table} names {name} twice. An image can have only one class.")
        seen.add(path)
        splits.setdefault(split.lower() or "train", {}).setdefault(composed(label), []).append(path)
    return _layout(table, splits)


def _rows(table: Path) -> list[list[str]]:
    """Returns the headings and the rows below them, without blank ones."""
    try:
        text = table.read_text("utf-8-sig")
        rows = _json_rows(text) if table.suffix.lower() == ".jsonl" else _csv_rows(text)
        rows = [[cell.strip() for cell in row] for row in rows]
    except (OSError, ValueError, TypeError, AttributeError, csv.Error) as error:
        raise UsageError(f"cannot read {table} as a table in UTF-8: {error}") from error
    return [row for row in rows if any(row)]


def _json_rows(text: str) -> list[list[str]]:
    records = [json.loads(line) for line in text.split("\n") if line.strip()]
    names = list(dict.fromkeys(name for record in records for name in record))
    cells = ([record.get(name) for name in names] for record in records)
    return [names, *(["" if cell is None else str(cell) for cell in row] for row in cells)]


def _csv_rows(text: str) -> list[list[str]]:
    """Starts at the headings, which may lie below a title or Excel's hint of the separator."""
    lines = text.strip("\n").split("\n")

    def read(part: list[str]) -> list[list[str]]:
        separator = max(",;\t|", key=part[0].count)
        return list(csv.reader(io.StringIO("\n".join(part)), delimiter=separator))

    def is_heading(line: str) -> bool:
        headings = next(iter(read([line])), [])
        return all(_matching_columns(headings, role) for role in ("path", "label"))

    start = next((at for at, line in enumerate(lines[:_MOST_TITLE_LINES]) if is_heading(line)), 0)
    headings, *rows = read(lines[start:]) or [[]]
    # R writes no heading above its row names. A separator that ends each row adds no column.
    has_row_names = rows and all(len(r) == len(headings) + 1 and r[-1] for r in rows if r)
    return [["", *headings] if has_row_names else headings, *rows]


def _matching_columns(headings: list[str], role: str) -> list[int]:
    plain = [re.sub(r"[\W_]", "", heading.lower()) for heading in headings]
    groups = ([at for at, name in enumerate(plain) if name in g.split()] for g in _HEADINGS[role])
    return next(filter(None, groups), [])


def _column(table: Path, headings: list[str], role: str) -> int | None:
    found = _matching_columns(headings, role)
    if len(found) == 1:
        return found[0]
    if role == "split" and not found:
        return None
    raise UsageError(f"{table} needs exactly one column such as {role!r}, but has {headings}")


def _layout(table: Path, splits: dict[str, ByClass]) -> Layout:
    train = [name for name in TRAIN_WORDS if name in splits]
    test = [name for name in TEST_WORDS if name in splits]
    if len(train) != 1 or splits.keys() - {*train, *test}:
        raise UsageError(
            f"the splits of {table} must be train and perhaps test, not {sorted(splits)}"
        )
    if test[1:]:
        logger.warning(f"{table}: passed over the split {test[1]}, and testing on {test[0]}")
    return Layout(splits[train[0]], splits[test[0]] if test else None)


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
        raise UsageError(f"{self._table} names {name}, not found in {folder}")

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
