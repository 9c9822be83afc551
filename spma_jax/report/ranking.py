"""Orders the methods and variants of an experiment, best first."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

from spma_jax.training.pool import Pool, Run, by_method


def ranked_metric(runs: Sequence[Run]) -> str:
    return "a_last" if "a_last" in runs[0]["metrics"] else "harmonic_mean"


def ranking(runs: Sequence[Run]) -> dict[str, dict[int, float]]:
    """Returns scores by method and seed, best first. Seeds vary, so it uses shared ones if any."""
    metric = ranked_metric(runs)
    scores = {
        method: {run["seed"]: run["metrics"][metric] for run in group}
        for method, group in by_method(runs).items()
    }
    if shared := set.intersection(*map(set, scores.values())):
        scores = {method: {seed: own[seed] for seed in shared} for method, own in scores.items()}
    return dict(sorted(scores.items(), key=lambda item: -statistics.fmean(item[1].values())))


def best_of(pool: Pool, count: int) -> Pool:
    """Keeps the pool's best `count` methods, in their original order."""
    best = list(ranking(pool.runs))[:count]
    groups = (runs for method, runs in pool.methods.items() if method in best)
    return replace(pool, runs=[run for runs in groups for run in runs])
