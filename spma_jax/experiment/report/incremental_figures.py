"""The figures of the GATF paper, redrawn from our runs."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from spma_jax.experiment.pool import Pool, Run
from spma_jax.experiment.report.drawing import (
    COLOURS,
    Plot,
    accuracy_matrices,
    add_legend,
    band,
    look,
    panels,
    wrapped,
)


def accuracy_by_task(pool: Pool) -> Plot:
    figure, (axes,) = panels(1, side=3.6)
    for method, runs in pool.methods.items():
        band(axes, 1, [run["accuracies"] for run in runs], look(pool, method))
    axes.set(xlabel="Tasks learned", ylabel="Accuracy on all classes so far")
    add_legend(figure)
    return Plot("Accuracy by task", "Lines are means, and bands span the seeds.", figure)


def accuracy_matrix(pool: Pool) -> Plot:
    figure = accuracy_matrices(pool, 1, "After task", "Task")
    return Plot("The accuracy matrix", "Read down a column to see a task being forgotten.", figure)


def drift(pool: Pool) -> Plot | None:
    titles = {"drift_before": "Before its transport", "drift_after": "After its transport"}
    figure = _lines(pool, titles, _final, 1, "Old task", "Distance from the true means")
    caption = "How far each old task's stored class means are off, after the last task."
    return Plot("Prototype drift", caption, figure) if figure else None


def tail_error(pool: Pool) -> Plot | None:
    axes = "Principal axis, widest first", "Squared error over variance"
    if figure := _lines(pool, {"tail_error": ""}, _final, 1, *axes):
        figure.axes[0].set_yscale("log")
        # The default tick labels need math text, which the style turns off.
        figure.axes[0].yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        figure.axes[0].yaxis.set_minor_formatter(NullFormatter())
    caption = "The error of the transported means along each axis of a class, after the last task."
    return Plot("Tail error", caption, figure) if figure else None


def margins(pool: Pool) -> Plot | None:
    figure = _by_task(pool, {"margin_mean": "Mean", "margin_median": "Median"}, "Margin")
    caption = (
        "For test images of old classes, the score of the true class minus the best other. "
        "Logits and distances have different units."
    )
    return Plot("Margins", caption, figure) if figure else None


def margin_distribution(pool: Pool) -> Plot | None:
    if not (quantiles := _recorded(pool, _final, "margin_quantiles")):
        return None
    figure, axes = panels(len(quantiles), side=2.2, sharey=True)
    for panel, (method, by_seed) in zip(axes, quantiles.items(), strict=True):
        shares = np.linspace(0, 1, len(by_seed[0]) + 2)[1:-1]
        panel.plot(np.mean(by_seed, 0), shares, color=look(pool, method)["color"])
        panel.axvline(0, color="grey", ls=":")
        panel.set(title=wrapped(method), xlabel="Margin")
    axes[0].set_ylabel("Share of images below it")
    caption = "The old classes' margins after the last task. Left of the dots, an image is wrong."
    return Plot("The distribution of margins", caption, figure)


def margin_bound(pool: Pool) -> Plot | None:
    titles = {"right_by_true_means": "By the true means"}
    titles |= {"right_by_stored_means": "By the stored ones", "right_by_the_bound": "For certain"}
    figure = _by_task(pool, titles, "Share classified correctly")
    caption = (
        "For training images of the previous task. An image is right for certain if its margin "
        "under the true means exceeds the errors of the stored ones."
    )
    return Plot("The margin bound", caption, figure) if figure else None


def neighborhoods(pool: Pool) -> Plot | None:
    if not (views := _recorded(pool, _final, "transport_view")):
        return None
    figure, axes = panels(len(views), columns=3, side=2.8)
    for panel, (method, (view, *_)) in zip(axes, views.items(), strict=True):
        points, before, after = (
            np.array(view[name])[:, [0, -1]] for name in ("features", "before", "after")
        )
        colours = COLOURS[: len(before)]
        by_point = [colours[label] for label in view["labels"]]
        panel.scatter(points[:, 0], points[:, 1], 6, by_point, alpha=0.4, linewidths=0)
        panel.plot(*np.transpose([before, after], (2, 0, 1)), color="grey", lw=0.8, zorder=1)
        panel.scatter(before[:, 0], before[:, 1], 40, "white", edgecolors=colours)
        panel.scatter(after[:, 0], after[:, 1], 40, colours, edgecolors="black")
        panel.set(title=wrapped(method), xticks=[], yticks=[])
    caption = (
        "Dots are the previous task's images under the last network, for the first seed. Rings are "
        "their stored means before the transport, and discs after it."
    )
    return Plot("Neighbourhoods before and after transport", caption, figure)


def confusion(pool: Pool) -> Plot | None:
    titles = {"old_as_new": "Old taken for new", "new_as_old": "New taken for old"}
    figure = _by_task(pool, titles, "Share of test images")
    caption = "New means a class of the latest task."
    return Plot("Confusion between old and new", caption, figure) if figure else None


def _final(run: Run, name: str) -> object:
    return run["diagnostics"][-1].get(name)


def _recorded(pool: Pool, read: Callable[[Run, str], object], name: str) -> dict[str, list[Any]]:
    """Returns a diagnostic's values by method, for the seeds that recorded it."""
    found = {method: [read(run, name) for run in runs] for method, runs in pool.methods.items()}
    return {method: list(filter(None, values)) for method, values in found.items() if any(values)}


def _by_task(pool: Pool, titles: dict[str, str], y: str) -> Figure | None:
    def series(run: Run, name: str) -> list[float] | None:
        values = [entry.get(name) for entry in run["diagnostics"][1:]]
        return None if None in values else values

    return _lines(pool, titles, series, 2, "After task", y)


def _lines(
    pool: Pool,
    titles: dict[str, str],
    read: Callable[[Run, str], object],
    first: int,
    x: str,
    y: str,
) -> Figure | None:
    """Returns a figure with a panel for each diagnostic in `titles`, or None if no run has them."""
    if not _recorded(pool, read, next(iter(titles))):
        return None
    figure, axes = panels(len(titles), side=3.2, sharey=True)
    for panel, (name, title) in zip(axes, titles.items(), strict=True):
        for method, by_seed in _recorded(pool, read, name).items():
            band(panel, first, by_seed, look(pool, method))
        panel.set(title=title, xlabel=x)
    axes[0].set_ylabel(y)
    add_legend(figure)
    return figure


FIGURES = (
    *(accuracy_by_task, accuracy_matrix, drift, neighborhoods, tail_error),
    *(margins, margin_distribution, margin_bound, confusion),
)
