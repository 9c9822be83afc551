"""`spma-jax report`."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from spma_jax.cli.shared import add_command, loading_jax


def add_commands(commands: Any) -> None:
    parser = add_command(commands, report)
    parser.add_argument("workdirs", nargs="+", metavar="WORKDIR")
    parser.add_argument("--output", metavar="FOLDER", help="by default the workdir, or ./report")


def report(arguments: argparse.Namespace) -> None:
    """Pool workdirs of one experiment into a page, with its tables and figures as files."""
    with loading_jax():
        from spma_jax.report.page import write_report
        from spma_jax.report.tables import results_table
        from spma_jax.training.pool import pool
    first, *others = arguments.workdirs
    folder = Path(os.path.expanduser(arguments.output or ("report" if others else first)))
    pooled = pool(arguments.workdirs)
    write_report(pooled, folder, with_files=True)
    print(results_table(pooled.runs))
    print(f"wrote {folder / 'report.html'}, with tables/ and figures/ beside it", file=sys.stderr)
