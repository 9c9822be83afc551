"""Reads the cells of a CSV, TSV or JSON lines file, and finds its columns by their headings."""

import csv
import io
import json
import logging
import re
from pathlib import Path
from typing import NamedTuple, TypeVar

from spma_jax.data.readers.layouts import TEST_WORDS, TRAIN_WORDS
from spma_jax.system.errors import UsageError

logger = logging.getLogger(__name__)

Part = TypeVar("Part")

SUFFIXES = (".csv", ".tsv", ".jsonl")
_LABELS = "label labels class classname category species breed target choice"
# The headings of each column, in lower case and without separators. Later groups count only if
# no earlier one is there.
_HEADINGS = {
    "path": (
        "path paths filepath filepaths imagepath file filename image imagename img",
        "imageid id",
    ),
    "text": (
        "text texts",
        "sentence utterance query question message body content comment review description",
    ),
    "label": (_LABELS,),
    "text label": (_LABELS, "intent topic"),
    "split": ("split set subset partition",),
}
_MOST_TITLE_LINES = 20


class Cells(NamedTuple):
    """A table without its blank rows. `lines` tells on which line of the file each row begins."""

    path: Path
    headings: list[str]
    rows: list[list[str]]
    lines: list[int]

    @classmethod
    def read(cls, path: Path, roles: tuple[str, ...]) -> "Cells":
        """Reads from the headings for those columns on, which may lie below a title."""
        try:
            text = path.read_text("utf-8-sig")
            found = _json_rows(text) if path.suffix.lower() == ".jsonl" else _csv_rows(text, roles)
        except (OSError, ValueError, TypeError, AttributeError, csv.Error) as error:
            advice = '. Save it as "CSV UTF-8".' if isinstance(error, UnicodeError) else ""
            raise UsageError(f"cannot read {path} as a table in UTF-8: {error}{advice}") from error
        rows = [(line, [cell.strip() for cell in row]) for line, row in found]
        (first, headings), *below = [(line, row) for line, row in rows if any(row)] or [(0, [])]
        # In a table of one column, a row with an empty cell is not a blank line.
        rows = [(n, row) for n, row in rows if n > first and row] if len(headings) == 1 else below
        return cls(path, headings, [row for _, row in rows], [line for line, _ in rows])

    def has(self, role: str) -> bool:
        return bool(_matching_columns(self.headings, role))

    def columns(self, *roles: str) -> list[list[str]]:
        """Returns the cells of those columns. A table with no split is all for training."""
        places = [self._place(role) if role != "split" or self.has(role) else -1 for role in roles]
        if unread := [name for at, name in enumerate(self.headings) if name and at not in places]:
            logger.info(f"{self.path}: skipped the columns {unread}")
        return [
            ["train" if at < 0 else row[at] if at < len(row) else "" for row in self.rows]
            for at in places
        ]

    def _place(self, role: str) -> int:
        if len(found := _matching_columns(self.headings, role)) == 1:
            return found[0]
        name = role.split()[-1]
        is_of_texts = role == "path" and self.has("text")
        raise UsageError(
            f"{self.path} needs exactly one column such as {name!r}, but has {self.headings}. "
            + ("Texts need --config=texts." if is_of_texts else f"Rename yours to {name!r}.")
        )


def train_and_test(table: Path, splits: dict[str, Part]) -> tuple[Part, Part | None]:
    """Returns the training split and any test split, given all by their names in lower case."""
    train = [name for name in TRAIN_WORDS if name in splits]
    test = [name for name in TEST_WORDS if name in splits]
    if len(train) != 1 or splits.keys() - {*train, *test}:
        raise UsageError(
            f"the splits of {table} must be train and perhaps test, not {sorted(splits)}"
        )
    if test[1:]:
        logger.warning(f"{table}: skipped the split {test[1]}, and testing on {test[0]}")
    return splits[train[0]], splits[test[0]] if test else None


def _json_rows(text: str) -> list[tuple[int, list[str]]]:
    records = {}
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                records[number] = json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is not JSON ({error.msg})") from error
        if not isinstance(records.get(number, {}), dict):
            raise ValueError(f"line {number} must be one JSON object, as every line must")
    names = list(dict.fromkeys(name for record in records.values() for name in record))
    cells = ((number, map(record.get, names)) for number, record in records.items())
    return [(0, names), *((n, ["" if v is None else str(v) for v in row]) for n, row in cells)]


def _csv_rows(text: str, roles: tuple[str, ...]) -> list[tuple[int, list[str]]]:
    def separator(line: str) -> str:
        return max(",;\t|", key=line.count)

    def is_heading(line: str) -> bool:
        headings = next(csv.reader([line[:10_000]], delimiter=separator(line)), [])
        return all(_matching_columns(headings, role) for role in roles)

    lines = text.split("\n")
    filled = [at for at, line in enumerate(lines) if line][:_MOST_TITLE_LINES] or [0]
    start = next((at for at in filled if is_heading(lines[at])), filled[0])
    # A quote that is never closed would otherwise make one text of all the rows below it.
    options = {"delimiter": separator(lines[start]), "strict": "text" in roles}
    reader = csv.reader(io.StringIO("\n".join(lines[start:])), **options)  # type: ignore[arg-type]
    found, line = [], start + 1
    usual_limit = csv.field_size_limit(len(text) + 1)
    try:
        for row in reader:
            # Many programs write tabs with no quoting, and a text may well begin with a quote.
            if options["delimiter"] == "\t" and any("\t" in c and "\n" in c for c in row):
                raise csv.Error("it takes in further rows")
            found.append((line, row))
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"the row on line {line} has a stray quote ({error}). Put that cell in quotes, and "
            "double the quotes inside it."
        ) from error
    finally:
        csv.field_size_limit(usual_limit)
    (first, headings), *rows = found or [(0, [])]
    # R writes no heading above its row names. A separator that ends each row adds no column.
    filled_rows = [row for _, row in rows if row]
    has_row_names = all(len(row) == len(headings) + 1 and row[-1] for row in filled_rows)
    if has_row_names and "text" in roles:  # or else each text has a separator in it
        has_row_names = all(row[0].isdigit() for row in filled_rows)
    return [(first, ["", *headings] if rows and has_row_names else headings), *rows]


def _matching_columns(headings: list[str], role: str) -> list[int]:
    plain = [re.sub(r"[\W_]", "", heading.lower()) for heading in headings]
    groups = ([at for at, name in enumerate(plain) if name in g.split()] for g in _HEADINGS[role])
    return next(filter(None, groups), [])
