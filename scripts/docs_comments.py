"""A Griffe extension for the API reference."""

from typing import Any

import griffe


class CommentsAsDocstrings(griffe.Extension):
    """Shows an attribute's comment, at its end or directly above it, as its description."""

    def on_attribute_instance(self, *, attr: Any, **_: Any) -> None:
        if attr.docstring:
            return
        above, lines = "", attr.lines_collection[attr.filepath][: attr.lineno - 1]
        while lines and (line := lines.pop().strip()).startswith("# "):
            above = f"{line.removeprefix('# ')} {above}"
        if comment := attr.source.partition("  # ")[2].partition("\n")[0] or above:
            comment = comment.rpartition("  # ")[2]  # It may follow one for the type checker.
            attr.docstring = griffe.Docstring(comment[0].upper() + comment[1:], parent=attr)
