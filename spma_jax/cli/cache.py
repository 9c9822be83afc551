"""`spma-jax cache`."""

import argparse
from typing import Any

from spma_jax.cli.shared import add_command, show
from spma_jax.experiment.report.formats import markdown_text
from spma_jax.system import caches


def add_commands(commands: Any) -> None:
    parser = add_command(commands, cache)
    parser.add_argument(
        "--clear", nargs="?", const="all", choices=("all", *caches.KINDS), help="by default, all"
    )


def cache(arguments: argparse.Namespace) -> None:
    """Show or clear the caches of unpacked archives, compiled code, features and images."""
    rows = []
    for kind in caches.KINDS:
        if arguments.clear in ("all", kind):
            caches.clear(kind)
        found = caches.entries(kind)
        rows.append((kind, len(found), f"{sum(entry.size for entry in found) / 1e6:,.1f}"))
    show(f"{caches.root()}, limited to {caches.limit_bytes() / 1e9:g} GB\n")
    show(markdown_text([("Cache", "Entries", "MB"), *rows]))
