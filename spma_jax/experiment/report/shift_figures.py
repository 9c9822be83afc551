"""The figures of the SPMA paper, redrawn from our runs."""

import textwrap

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from spma_jax.data.readers.embedded import CLASSES, surface_points
from spma_jax.experiment.pool import Pool, Run, feature_view
from spma_jax.experiment.report.drawing import (
    COLOURS,
    Plot,
    accuracy_matrices,
    add_legend,
    look,
    panels,
    wrapped,
)
from spma_jax.experiment.report.metrics import METRICS

_LINE_INCHES = 0.17


def trade_off(pool: Pool) -> Plot:
    figure, (axes,) = panels(1, side=3.6)
    for method, runs in pool.methods.items():
        old, new, style = _values(runs, "old_after"), _values(runs, "new_after"), look(pool, method)
        axes.plot(old, new, color=style["color"], marker=style["marker"], ls="", alpha=0.35)
        axes.plot(old.mean(), new.mean(), **style, ls="", markersize=9)
    # A sweep may have several teachers for a seed.
    teachers = {(run["seed"], run["metrics"]["old_before"]) for run in pool.runs}
    before = np.mean([accuracy for _, accuracy in sorted(teachers)])
    axes.axvline(before, color="grey", ls=":", label="teacher")
    axes.set(xlabel="Old accuracy", ylabel="New accuracy")
    add_legend(figure)
    caption = "Large marks are means, and faint ones single seeds. Up and to the right is better."
    return Plot("Old against new", caption, figure)


def geometry(pool: Pool) -> Plot:
    figure, axes = panels(2, side=3.2, sharey=True)
    for panel, name in zip(axes, ("cka", "distance_correlation"), strict=True):
        for method, runs in pool.methods.items():
            values, style = _values(runs, name), look(pool, method)
            panel.plot(values, [method] * len(values), **style, ls="", alpha=0.35)
            panel.plot([values.mean()], [method], **style, markersize=9)
        panel.set_xlabel(METRICS[name].heading)
        panel.margins(0.15, 0.7 / max(len(pool.methods) - 1, 1))
        panel.locator_params(axis="x", nbins=4)
    names = [wrapped(method, 50) for method in pool.methods]
    axes[0].set_yticks(range(len(names)), names)
    axes[0].invert_yaxis()
    # The rows are evenly spaced, so each needs the room of the tallest name.
    lines = len(names) * max(name.count("\n") + 1 for name in names)
    figure.set_figheight(max(figure.get_figheight(), 0.6 + _LINE_INCHES * lines))
    caption = "How much of the teacher's geometry each student keeps. Faint marks are single seeds."
    return Plot("CKA and correlation", caption, figure)


def features(pool: Pool) -> Plot | None:
    seed = pool.runs[0]["seed"]
    runs = {name: run for name, own in pool.methods.items() for run in own if run["seed"] == seed}
    views = {method: view for method, run in runs.items() if (view := feature_view(run))}
    if not views:
        return None
    first = next(iter(views.values()))
    # Students of a sweep's other teachers are projected onto other axes, so they are left out.
    students = {name: v["student"] for name, v in views.items() if v["teacher"] == first["teacher"]}
    clouds = {"teacher": first["teacher"]} | students
    classes = sorted(set(first["labels"]["old"]))
    is_ribbon = pool.config["data"]["source"] == "ribbon"
    count = len(clouds) + 1 if is_ribbon else len(clouds)
    figure, axes = panels(count, columns=3, side=2.8, sharex=True, sharey=True)
    if is_ribbon:
        _draw_ribbon(figure, axes.pop(0))
    for panel, (title, cloud) in zip(axes, clouds.items(), strict=True):
        for domain, marker, stroke in (("old", "o", 0.0), ("new", "x", 0.6)):
            colours = [COLOURS[classes.index(label)] for label in first["labels"][domain]]
            x, y = np.transpose(cloud[domain])[[0, -1]]
            panel.scatter(x, y, 8, colours, marker=marker, linewidths=stroke)
        panel.set(title=wrapped(title), xticks=[], yticks=[])
    names = [_short(pool.class_names[label]) for label in classes]
    keys = [axes[-1].scatter([], [], 20, colour) for colour in COLOURS[: len(names)]]
    figure.legend(keys, names, loc="outside right upper")
    caption = (
        f"Old (dots) and newest (crosses) test features of up to ten classes, for seed {seed}, on "
        "the two principal axes of the teacher's old ones."
    )
    if len(students) < len(views):
        caption += " Students of other teachers are left out."
    return Plot("Feature views", caption, figure)


def _short(name: str) -> str:
    return textwrap.fill("".join(c if c.isprintable() else ascii(c)[1:-1] for c in name[:60]), 20)


def _draw_ribbon(figure: Figure, replaced: Axes) -> None:
    axes = figure.add_subplot(replaced.get_subplotspec(), projection="3d", elev=60)
    replaced.remove()
    labels = np.arange(150 * CLASSES) % CLASSES
    points = surface_points(labels, np.random.RandomState(0))
    axes.scatter(*points.T, s=4, c=[COLOURS[label] for label in labels], linewidths=0)
    axes.set(title="the true surface", xticks=[], yticks=[], zticks=[])


def domains(pool: Pool) -> Plot | None:
    if min(len(run["accuracy_matrix"]) for run in pool.runs) < 3:
        return None
    figure = accuracy_matrices(pool, 0, "After shift", "Domain")
    return Plot("Every domain", "Domain 0 is the old data, and shift 0 the teacher.", figure)


def _values(runs: list[Run], metric: str) -> np.ndarray:
    return np.array([run["metrics"][metric] for run in runs])


FIGURES = (trade_off, geometry, features, domains)
