"""Generates the manual's reference pages from the source. `make reference` writes them."""

from pathlib import Path

from scripts.reference import api, commands, config, methods

DOCS = Path(__file__).parents[2] / "docs"
NOTICE = "<!-- Generated from the source by `make reference`. Do not edit. -->"
PAGES = {"api.md": api, "commands.md": commands, "config.md": config, "methods.md": methods}


def generated(name: str) -> str:
    """Returns the text that a page must have."""
    return "\n\n".join([NOTICE, *filter(None, PAGES[name].blocks())]) + "\n"
