"""Figures of how a method's results move as a sweep varies one of its settings."""

import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.ticker import NullLocator

from spma_jax.experiment.pool import Pool, Run, ranked_metric
from spma_jax.experiment.report.drawing import COLOURS, Plot, Style, add_legend, panels, wrapped
from spma_jax.experiment.report.metrics import METRICS
from spma_jax.settings.identity import config_values
from spma_jax.settings.run import split_variant

# In order of preference, where they vary together.
_BUDGETS = {"anchors.per_class": "Stored images a class", "memory.size": "Stored images"}
_BUDGETS |= {"replay": "Replayed images", "replay_size": "Stored images"}


class Curve(NamedTuple):
    method: str
    field: str
    points: dict[float, list[Run]]  # by the field's value, in rising order

    @property
    def name(self) -> str:
        """The method's name, with the changes that all the curve's points share."""
        first, *others = (runs[0]["variant"].split("@") for runs in self.points.values())
        shared = [change for change in first if all(change in own for own in others)]
        return "@".join([self.method, *filter(None, shared)])

    def means(self, metric: str) -> list[float]:
        return [_mean(runs, metric) for runs in self.points.values()]


def weight_curves(pool: Pool) -> Plot | None:
    if "old_after" not in pool.runs[0]["metrics"]:
        return None
    if not (curves := list(_curves(pool, lambda field: field not in _BUDGETS))):
        return None
    paths = [np.transpose([c.means("old_after"), c.means("new_after")]) for c in curves]
    # A panel each, so that one collapsed run does not squeeze every curve into a corner.
    figure, axes = panels(len(curves), side=3.0)
    for panel, curve, path in zip(axes, curves, paths, strict=True):
        style = _look(pool, curve)
        panel.plot(*path.T, **style)
        panel.add_collection(LineCollection(paths, color="0.85", lw=1, zorder=0), autolim=False)
        for value, point in zip(curve.points, path, strict=True):
            label = dict(textcoords="offset points", color=style["color"], size=7)
            panel.annotate(f"{value:g}", point, (3, 3), **label)
        panel.margins(0.15)
        title = f"{wrapped(curve.name)}\nby {curve.field}"
        panel.set(title=title, xlabel="Old accuracy", ylabel="New accuracy")
    caption = (
        "Means over seeds, with the setting's value at each. Other settings are at their best. "
        "Each panel has its own scale, and shows the other methods in grey."
    )
    return Plot("Old against new, as a setting varies", caption, figure)


def replay_budget(pool: Pool) -> Plot | None:
    if not (curves := list(_curves(pool, lambda field: field in _BUDGETS))):
        return None
    field = min((curve.field for curve in curves), key=list(_BUDGETS).index)
    curves = [curve for curve in curves if curve.field == field]
    wanted = ("old_after", "harmonic_mean", "compatibility", "a_last", "a_inc")
    shown = [name for name in wanted if all(name in run["metrics"] for run in pool.runs)]
    figure, axes = panels(len(shown), side=3.0)
    budgets = sorted({value for curve in curves for value in curve.points})
    for panel, metric in zip(axes, shown, strict=True):
        for curve in curves:
            x, style = list(curve.points), _look(pool, curve)
            panel.plot(x, curve.means(metric), **style)
            values = [[run["metrics"][metric] for run in runs] for runs in curve.points.values()]
            low, high = list(map(min, values)), list(map(max, values))
            panel.fill_between(x, low, high, color=style["color"], alpha=0.15, lw=0)
        panel.set(xscale="log" if budgets[0] else "linear", xlabel=_BUDGETS[field])
        panel.set_ylabel(METRICS[metric].heading)
        panel.set_xticks(budgets, [f"{budget:g}" for budget in budgets])
        panel.xaxis.set_minor_locator(NullLocator())
    add_legend(figure)
    caption = "Lines are means, and bands span the seeds. Other settings are at their best."
    return Plot("The replay budget", caption, figure)


def _curves(pool: Pool, is_wanted: Callable[[str], bool]) -> Iterator[Curve]:
    """Yields each method's longest series of variants that differ only in one wanted number.

    Among equally long ones, a field of its preset comes first, and then the best result.
    """
    metric, shared = ranked_metric(pool.runs), pool.records[0]["identity"]["shared"]
    series: dict[str, dict[tuple[str, str], dict[float, list[Run]]]] = {}
    for name, runs in pool.methods.items():
        values = shared | config_values({name: runs[0]["preset"]}, name)
        own = series.setdefault(split_variant(name)[0], {})
        for path, value in values.items():
            if type(value) in (int, float) and is_wanted(_field(path)):
                rest = repr(sorted((values | {path: None}).items()))
                own.setdefault((path, rest), {})[value] = runs

    def merit(path: str, points: dict[float, list[Run]]) -> tuple[int, bool, float]:
        best = max(_mean(runs, metric) for runs in points.values())
        return len(points), path.startswith("presets."), best

    for method, own in series.items():
        if varied := [(path, points) for (path, _), points in own.items() if len(points) > 1]:
            path, points = max(varied, key=lambda pair: merit(*pair))
            yield Curve(method, _field(path), dict(sorted(points.items())))


def _field(path: str) -> str:
    return path.rpartition(".")[2] if path.startswith("presets.") else path


def _mean(runs: list[Run], metric: str) -> float:
    return statistics.fmean(run["metrics"][metric] for run in runs)


def _look(pool: Pool, curve: Curve) -> Style:
    index = [*dict.fromkeys(run["method"] for run in pool.runs)].index(curve.method)
    return {"color": COLOURS[index % len(COLOURS)], "marker": "o", "label": curve.name}


FIGURES = (weight_curves, replay_budget)
