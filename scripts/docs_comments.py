"""A Griffe extension for the API reference."""

from typing import Any

import griffe


class CommentsAsDocstrings(griffe.Extension):
    """Shows the comment that ends an attribute's line as that attribute's description."""

    def on_attribute_instance(self, *, attr: Any, **_: Any) -> None:
        if comment := attr.source.partition("  # ")[2]:
            attr.docstring = griffe.Docstring(comment[0].upper() + comment[1:], parent=attr)
