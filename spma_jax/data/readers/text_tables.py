"""Reads texts from a table, or from a folder with a table for each split."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from spma_jax.data.arrays import Domain, Split
from spma_jax.data.conventions import clean_labels
from spma_jax.data.readers.cells import SUFFIXES, Cells, train_and_test
from spma_jax.data.readers.layouts import TEST_WORDS, TRAIN_WORDS
from spma_jax.data.selection import labelled_domain
from spma_jax.data.texts import Tokenize
from spma_jax.settings.run import DataSettings
from spma_jax.system.errors import UsageError, brief


def holds_texts(source: Path) -> bool:
    """Returns True if the source's tables have a column of texts, and none that names images."""
    tables = [Cells.read(path, ("text label",)) for path in _tables(source)]
    named = (
        cells._replace(headings=[*{h.lower() for h in cells.headings} - {"id"}]) for cells in tables
    )
    return bool(tables) and all(cells.has("text") and not cells.has("path") for cells in named)


def read_texts(source: Path, settings: DataSettings, tokenize: Tokenize) -> Domain:
    """Reads the columns text, label and any split. A folder holds train.csv, and any test.csv."""
    if not (tables := _tables(source)):
        problem = "is not a table of texts" if source.exists() else "does not exist"
        raise UsageError(
            f"{str(source)!r} {problem}. A text encoder takes a .csv, .tsv or .jsonl file with the "
            "columns text and label, or a folder with train.csv and perhaps test.csv."
        )
    splits: dict[str, list[tuple[str, str, str]]] = {}
    for table in tables:
        cells = _checked(table, ("text", "text label"))
        for line, text, label, split in zip(
            cells.lines, *cells.columns("text", "text label", "split"), strict=True
        ):
            if not (label and split):
                raise UsageError(
                    f"{table}:{line} has no {'split' if label else 'label'}: {brief(text)}. Fill "
                    "it in, or leave the row out."
                )
            name = (split if table == source else table.stem).lower()
            splits.setdefault(name, []).append((f"{table}:{line}", text, label))

    def as_split(rows: list[tuple[str, str, str]]) -> Split:
        names, texts, labels = (np.array(column, object) for column in zip(*rows, strict=True))
        values = clean_labels("the labels", labels.astype(str), len(rows))
        return Split(tokenize(texts, names), values, names, texts=texts)  # type: ignore[arg-type]

    rows, tested = train_and_test(source, splits)
    train, test = as_split(rows), as_split(tested) if tested else None
    if test and test.labels.dtype.kind != train.labels.dtype.kind:
        train, test = (replace(each, labels=each.labels.astype(str)) for each in (train, test))
    return labelled_domain(train, test, settings, source, [text for _, text, _ in rows])


def unlabelled_texts(path: Path) -> list[tuple[str, str]]:
    """Returns the place and the text of each row of a table, or of each line of a .txt file."""
    if path.suffix.lower() in SUFFIXES:
        cells = _checked(path, ("text",))
        lines = zip(cells.lines, *cells.columns("text"), strict=True)
        return [(f"{path}:{line}", text) for line, text in lines]
    if path.suffix.lower() != ".txt":
        raise UsageError(f"the model takes texts, and {path} is no .csv, .tsv, .jsonl or .txt file")
    try:
        texts = path.read_text("utf-8-sig").split("\n")
    except ValueError as error:
        raise UsageError(f"cannot read {path} as text in UTF-8: {error}") from error
    if not any(map(str.strip, texts)):
        raise UsageError(f"{path} holds no text")
    return [(f"{path}:{line}", text) for line, text in enumerate(texts, 1) if text.strip()]


def _checked(table: Path, roles: tuple[str, ...]) -> Cells:
    cells = Cells.read(table, roles)
    if not cells.rows:
        raise UsageError(f"{table} needs a row of headings, and one for each text")
    for line, row in zip(cells.lines, cells.rows, strict=True):
        if any(row[len(cells.headings) :]):
            raise UsageError(
                f"{table}:{line} has more cells than there are headings: {brief(row)}. Put a text "
                "that holds the separator in quotes."
            )
    return cells


def _tables(source: Path) -> list[Path]:
    if not source.is_dir():
        return [source] if source.suffix.lower() in SUFFIXES and source.is_file() else []
    tables = (path for path in sorted(source.iterdir()) if path.suffix.lower() in SUFFIXES)
    found = [path for path in tables if path.stem.lower() in (*TRAIN_WORDS, *TEST_WORDS)]
    if len({path.stem.lower() for path in found}) < len(found):
        raise UsageError(f"{source} has two tables for one split. Name the file that you mean.")
    return found
