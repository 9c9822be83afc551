"""Reads a table of image paths and labels, as Kaggle, labelling tools and spreadsheets write it."""

import csv
import io
import logging
import re
from pathlib import Path, PurePosixPath

from spma_jax.data.layouts import TEST_WORDS, TRAIN_WORDS, ByClass, Layout
from spma_jax.data.listing import Finder, composed
from spma_jax.errors import UsageError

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


def read_table(table: Path) -> Layout:
    try:
        text = table.read_text("utf-8-sig").lstrip()
        text = re.sub(r"^sep=.\n", "", text)  # Excel's hint
        separator = max(",;\t|", key=text.partition("\n")[0].count)
        rows = [
            [cell.strip() for cell in row]
            for row in csv.reader(io.StringIO(text), delimiter=separator)
        ]
    except (OSError, ValueError, csv.Error) as error:
        raise UsageError(f"cannot read {table} as a CSV in UTF-8: {error}") from error
    if len(rows := [row for row in rows if any(row)]) < 2:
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


def _column(table: Path, headings: list[str], role: str) -> int | None:
    plain = [re.sub(r"[\W_]", "", heading.lower()) for heading in headings]
    for group in _HEADINGS[role]:
        if len(found := [at for at, name in enumerate(plain) if name in group.split()]) == 1:
            return found[0]
        if found:
            break
    if role == "split" and not found:
        return None
    raise UsageError(f"{table} needs exactly one column such as {role!r}, but has {headings}")


def _layout(table: Path, splits: dict[str, ByClass]) -> Layout:
    train, test = (
        [name for name in words if name in splits] for words in (TRAIN_WORDS, TEST_WORDS)
    )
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
        folder, given = self._table.parent, PurePosixPath(composed(name).replace("\\", "/"))
        if (folder / given).is_file():
            return folder / given
        if not self._by_name:
            for path in Finder().images(folder):
                for key in {path.name, path.stem}:
                    self._by_name.setdefault(composed(key), []).append(path)
        # The folders that it names must agree, as far as both paths go.
        found = [
            path
            for path in self._by_name.get(given.name, [])
            if all(
                map(
                    str.__eq__,
                    given.parent.parts[::-1],
                    map(composed, path.parent.relative_to(folder).parts[::-1]),
                )
            )
        ]
        if len(found) != 1:
            problem = (
                f"which could be {found[0]} or {found[1]}" if found else f"not found in {folder}"
            )
            raise UsageError(f"{self._table} names {name}, {problem}")
        return found[0]
