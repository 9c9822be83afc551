"""Formats rows of cells as CSV, Markdown or LaTeX, and escapes each format's special text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

_FORMULA_STARTS = tuple("=+-@\t\r")
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "\N{MINUS SIGN}": "$-$",
}


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    """Returns CSV. Text that a spreadsheet would take for a formula gets a leading apostrophe."""

    def cell(value: object) -> object:
        is_formula = isinstance(value, str) and value.startswith(_FORMULA_STARTS)
        return f"'{value}" if is_formula else value

    text = io.StringIO()
    csv.writer(text).writerows(map(cell, row) for row in rows)
    return text.getvalue()


def markdown_text(rows: Iterable[Sequence[object]]) -> str:
    """Returns a Markdown table, padded to read well in a terminal. The first row is the heading."""
    # An underscore inside a word, as in spma_og, is no emphasis.
    special = re.compile(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])")
    cells = [[special.sub(r"\\\g<0>", _one_line(value)) for value in row] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def latex_text(rows: Sequence[Sequence[object]], text_columns: int = 1) -> str:
    """Returns a LaTeX tabular that needs the booktabs package."""
    heading, *body = (" & ".join(map(latex_escaped, row)) + r" \\" for row in rows)
    columns = "l" * text_columns + "r" * (len(rows[0]) - text_columns)
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", heading, r"\midrule", *body]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])


def latex_escaped(value: object) -> str:
    return _one_line(value).translate(str.maketrans(_LATEX))


def _one_line(value: object) -> str:
    return re.sub(r"[\x00-\x1f\x7f]", " ", str(value))
