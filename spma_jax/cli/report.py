"""`spma-jax report`."""

import argparse
from dataclasses import replace
from typing import Any

from spma_jax.cli.shared import add_command, loading_jax, say, show
from spma_jax.experiment.report.formats import markdown_text
from spma_jax.experiment.report.saving import PAGE, require_page_writable
from spma_jax.system.errors import unknown
from spma_jax.system.files import location


def add_commands(commands: Any) -> None:
    parser = add_command(commands, report)
    parser.add_argument("workdirs", nargs="+", metavar="WORKDIR")
    parser.add_argument("--output", metavar="FOLDER", help="by default the workdir, or ./report")
    parser.add_argument("--against", metavar="METHOD", help="the row to compare the others with")


def report(arguments: argparse.Namespace) -> None:
    """Pool workdirs of one experiment into a page, with its tables and figures as files."""
    with loading_jax():
        from spma_jax.experiment.pool import pools_by_split
        from spma_jax.experiment.report.page import write_report, write_reports
        from spma_jax.experiment.report.tables import results_table, splits_table
    first, *others = arguments.workdirs
    folder = location(arguments.output or ("report" if others else first))
    pools, against = pools_by_split(arguments.workdirs), arguments.against
    for name, pooled in pools.items():
        if against and against not in pooled.methods:
            raise unknown("method for --against", against, pooled.methods)
        pools[name] = replace(pooled, against=against)
    if len(pools) > 1:
        write_reports(pools, folder)
        show(markdown_text(splits_table(pools).rows))
        return say(f"wrote {folder / 'tables'}, and a report of each split")
    (pooled,) = pools.values()
    write_report(pooled, folder, with_files=True, seen=require_page_writable(folder))
    show(results_table(pooled.runs))
    say(f"wrote {folder / PAGE}, with tables/ and figures/ beside it")
