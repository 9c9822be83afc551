"""Writes report.html, and the tables and figures as files."""

import base64
from pathlib import Path
from typing import Any

import jinja2

from spma_jax.report import incremental_figures, shift_figures
from spma_jax.report.drawing import Plot, loss_terms, styled
from spma_jax.report.for_papers import tidy_seeds, tidy_tasks
from spma_jax.report.formats import csv_text
from spma_jax.report.metrics import METRICS
from spma_jax.report.tables import TABLES, shown_metrics, splits_table, tables
from spma_jax.training.pool import Pool, best_of, scored_on
from spma_jax.training.storage import write_whole

_MOST_DRAWN = 16
_FIGURES: dict[str, tuple[Any, ...]] = {
    "shift": shift_figures.FIGURES,
    "incremental": incremental_figures.FIGURES,
}


def write_report(pool: Pool, folder: Path, *, with_files: bool) -> None:
    drawn = best_of(pool, _MOST_DRAWN)
    if with_files:
        _remove_earlier_files(folder)
    with styled():
        plots: dict[str, Plot] = {
            draw.__name__: plot
            for draw in (*_FIGURES[pool.config["protocol"]], loss_terms)
            if (plot := draw(drawn))
        }
        images = {name: plot.render("svg") for name, plot in plots.items()}
        write_whole(folder / "report.html", _page(pool, plots, images))
        if not with_files:
            return
        for name, plot in plots.items():
            write_whole(folder / "figures" / f"{name}.svg", images[name])
            write_whole(folder / "figures" / f"{name}.pdf", plot.render("pdf"))
    for name, table in tables(pool).items():
        for suffix, text in table.as_files().items():
            write_whole(folder / "tables" / f"{name}.{suffix}", text)
    write_whole(folder / "tables" / "seeds.csv", csv_text(tidy_seeds(pool.runs)))
    write_whole(folder / "tables" / "tasks.csv", csv_text(tidy_tasks(pool.runs)))


def write_reports(pools: dict[str, Pool], folder: Path) -> None:
    """For several splits: a report of each in a folder of its own, and their joint table."""
    for name, pool in pools.items():
        write_report(pool, folder / name.replace(" ", "_"), with_files=True)
    for suffix, text in splits_table(pools).as_files().items():
        write_whole(folder / "tables" / f"splits.{suffix}", text)


def _remove_earlier_files(folder: Path) -> None:
    """Deletes an earlier report's tables and figures, which could be mistaken for this one's."""
    figures = [draw.__name__ for draws in _FIGURES.values() for draw in (*draws, loss_terms)]
    paths = [f"figures/{name}.{suffix}" for name in figures for suffix in ("svg", "pdf")]
    paths += [f"tables/{name}.{suffix}" for name in TABLES for suffix in ("csv", "md", "tex")]
    for path in paths:
        (folder / path).unlink(missing_ok=True)


def _page(pool: Pool, plots: dict[str, Plot], images: dict[str, bytes]) -> str:
    settings = dict(pool.records[0]["identity"]["shared"])
    for runs in pool.methods.values():
        settings |= runs[0]["preset"]
    environments = [entry for record in pool.records for entry in record["environments"]]
    loader = jinja2.PackageLoader("spma_jax.report", ".")
    templates = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    return templates.get_template("page.html").render(
        pool=pool,
        scored_on=scored_on(pool.records[0]["data"]),
        source=Path(pool.config["data"]["source"]).name,
        seeds=sorted({run["seed"] for run in pool.runs}),
        tables=tables(pool),
        plots=plots,
        most_drawn=_MOST_DRAWN,
        images={name: base64.b64encode(image).decode() for name, image in images.items()},
        metrics=[METRICS[name] for name in shown_metrics(pool.runs)],
        settings=sorted(settings.items()),
        environments=dict.fromkeys(map(_summary, environments)),
    )


def _summary(environment: dict[str, Any]) -> str:
    devices, versions = environment["hardware"]["devices"], environment["versions"]
    software = ", ".join(f"{name} {version}" for name, version in versions.items())
    commit = f", commit {environment['commit']}" if environment["commit"] else ""
    return f"{len(devices)} x {devices[0]}; {software}{commit}"
