"""Turns a config's `sweep` into variants of its methods, and shares them out among jobs."""

import itertools
import logging
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from spma_jax.model.recipes.defaults import field_at
from spma_jax.model.recipes.recipe import changes_for, require_variable
from spma_jax.settings.fields import checked, leaves, nested
from spma_jax.settings.run import Settings
from spma_jax.system import limits
from spma_jax.system.errors import UsageError

logger = logging.getLogger(__name__)


def with_checked_sweep(settings: Settings) -> Settings:
    """Checks each swept field and value, and makes plain Python values of them."""
    sweep = settings.sweep
    if sweep.index >= sweep.jobs:
        raise UsageError(f"sweep.index counts from 0, so it must be below sweep.jobs={sweep.jobs}")
    grid = {path: _axis(settings, path, values) for path, values in leaves(sweep.grid).items()}
    points = math.prod(map(len, grid.values()))
    limits.require_within(
        points, limits.GRID_POINTS, "sweep.grid has {} or more points", "Try fewer values."
    )
    variants = {}
    for name, changes in sweep.variants.items():
        if not re.fullmatch(r"[\w+.-]+", name) or not isinstance(changes, Mapping) or not changes:
            raise UsageError(
                f"sweep.variants.{name} must be a dict of config fields, under a name of letters, "
                "digits, _, + and -"
            )
        variants[name] = nested(
            {
                path: checked(f"sweep.variants.{name}.{path}", value, swept_type(settings, path))
                for path, value in leaves(changes).items()
            }
        )
    return replace(settings, sweep=replace(sweep, grid=nested(grid), variants=variants))


def report_idle_axes(settings: Settings) -> None:
    """Warns of a grid axis that no method reads. It is no error, as a run may omit methods."""
    used = {settings.preset_name(name) for name in settings.methods}
    for path in leaves(settings.sweep.grid):
        if path.startswith("presets.") and path.split(".")[1] not in used:
            logger.warning(f"sweep.grid.{path} changes none of these methods")


def swept_type(settings: Settings, path: str) -> object:
    kind = field_at(settings.protocol, path).kind
    require_variable(settings, path)
    return kind


def rows_of(settings: Settings, method: str) -> list[str]:
    """Returns the names of a method and its named variants, at every point of the grid.

    Fields that `method` already sets are not swept, so a full name returns only itself.
    """
    sweep, preset = settings.sweep, settings.preset_name(method)
    chosen = {_field(change) for change in method.split("@")[1:]}
    variants = {} if chosen & sweep.variants.keys() else sweep.variants
    named = [
        name
        for name, values in variants.items()
        if (changes := changes_for(preset, values)) and chosen.isdisjoint(map(_field, changes))
    ]
    grid = leaves(sweep.grid)
    points = (dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values()))
    # Axes of other methods' presets are dropped, which leaves duplicates to remove.
    suffixes = dict.fromkeys(
        tuple(c for c in changes_for(preset, nested(point)) if _field(c) not in chosen)
        for point in points
    )
    axes = {_field(change) for suffix in suffixes for change in suffix}
    for name in named:
        if twice := axes.intersection(map(_field, changes_for(preset, variants[name]))):
            raise UsageError(
                f"both sweep.grid and sweep.variants.{name} set {min(twice)}. Set it in only one "
                "of them."
            )
    heads = [method, *(f"{method}@{name}" for name in named)]
    return ["@".join((head, *suffix)) for head in heads for suffix in suffixes]


def share_of_job(settings: Settings) -> dict[int, list[str]]:
    """Returns this job's methods by seed. Runs are grouped by seed, so they share a teacher."""
    runs, sweep = list(itertools.product(settings.seeds, settings.methods)), settings.sweep
    if sweep.jobs > len(runs):
        raise UsageError(
            f"sweep.jobs is {sweep.jobs}, but there are only {len(runs)} runs. Lower it."
        )
    start, stop = (len(runs) * index // sweep.jobs for index in (sweep.index, sweep.index + 1))
    share: dict[int, list[str]] = {}
    for seed, method in runs[start:stop]:
        share.setdefault(seed, []).append(method)
    return share


def _field(change: str) -> str:
    return change.partition("=")[0]


def _axis(settings: Settings, path: str, values: object) -> tuple[object, ...]:
    kind, name = swept_type(settings, path), f"sweep.grid.{path}"
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise UsageError(f"{name} must be a tuple of the values to try, got {values!r}")
    first = itertools.islice(values, limits.GRID_POINTS + 1)  # A range can be endless, in effect.
    if not (axis := tuple(checked(name, value, kind) for value in first)):
        raise UsageError(f"{name} has no value")
    return axis
