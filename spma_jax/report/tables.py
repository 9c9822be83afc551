"""The table of results, as Markdown that also reads well in a terminal."""

import statistics
from collections.abc import Sequence
from typing import Any

from spma_jax.config.settings import join_variant

_HEADINGS = {
    "old_before": "Old before",
    "old_after": "Old",
    "new_after": "New",
    "harmonic_mean": "Harmonic",
    "cka": "CKA",
    "distance_correlation": "Dist. corr.",
    "support_inclusion": "Support",
    "anchor_cka": "Anchor CKA",
    "anchor_distance_correlation": "Anchor corr.",
    "a_last": "A_last",
    "a_inc": "A_inc",
    "forgetting": "Forgetting",
    "drift_before": "Drift before",
    "drift_after": "Drift after",
}


def results_table(runs: Sequence[dict[str, Any]]) -> str:
    """One row for each method: the mean and sample standard deviation over its seeds."""
    by_method: dict[str, list[dict[str, float]]] = {}
    for run in runs:
        by_method.setdefault(join_variant(run["method"], run["variant"]), []).append(run["metrics"])
    shown = [name for name in _HEADINGS if any(name in run["metrics"] for run in runs)]
    rows = [["Method", "Seeds", *(_HEADINGS[name] for name in shown)]]
    for method, seeds in by_method.items():
        cells = [_mean_and_std([metrics.get(name) for metrics in seeds]) for name in shown]
        rows.append([method, str(len(seeds)), *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _mean_and_std(values: Sequence[Any]) -> str:
    if None in values:
        return ""
    mean = f"{statistics.fmean(values):.3f}"
    return f"{mean} ± {statistics.stdev(values):.3f}" if len(values) > 1 else mean
