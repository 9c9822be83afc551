"""Times the calls and commands on feature rows, and whole experiments side by side."""

import argparse
import functools
import json
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from sklearn.covariance import OAS
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import spma_jax
from benchmarks.cases import in_turn, seconds
from benchmarks.launches import ours
from spma_jax.methods import Lda, RandomRidge, Ranpac

# Rows, their width, and classes.
_SIZES = ((300, 32, 6), (100_000, 384, 100))
_ROUNDING = 0.03  # Another number of cores can move a seed's accuracy by so much.


def made_up(count: int, width: int, classes: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    labels, centres = np.arange(count) % classes, np.random.RandomState(0).randn(classes, width)
    noise = np.random.default_rng(seed).standard_normal((count, width), np.float32)
    return (0.5 + 6 * width**-0.5 * centres).astype(np.float32)[labels] + noise, labels


def one_row() -> None:
    (x, y), (queries, _) = made_up(5000, 384, 50), made_up(200, 384, 50, seed=1)
    model = spma_jax.fit(Lda(), x, y)
    peer = LinearDiscriminantAnalysis("lsqr", covariance_estimator=OAS()).fit(x, y)
    if (agreed := np.mean(model.classify(queries).labels == peer.predict(queries))) < 0.98:
        sys.exit(f"scikit-learn gives only {agreed:.0%} of the rows our label")
    row = queries[:1]
    own, theirs = in_turn(
        2000, lambda: model.classify(row).probabilities, lambda: peer.predict_proba(row)
    )
    times = f"{1e3 * own:.3f} ms against scikit-learn's {1e3 * theirs:.3f}"
    print(f"classify, one row of 384 in 50 classes: {times}, so {theirs / own:.2f}")


def large_fit() -> None:
    for size in ((200_000, 512, 100), (400_000, 768, 1000)):
        x, y = made_up(*size)
        calls = functools.partial(spma_jax.fit, Lda()), LinearDiscriminantAnalysis("lsqr").fit
        own, theirs = in_turn(3, *(functools.partial(call, x, y) for call in calls))
        times = f"{own:.2f} s against scikit-learn's {theirs:.2f}"
        print(f"fit, lda on {size[0]:,} rows of {size[1]}: {times}, so {theirs / own:.2f}")


def small_updates() -> None:
    (x, y), (more, labels) = made_up(5000, 384, 50), made_up(100, 384, 50, seed=1)
    first = spma_jax.fit(RandomRidge(), x, y)

    def updated(size: int) -> None:
        model = first
        for start in range(0, len(more), size):
            model = model.update(more[start : start + size], labels[start : start + size])
        model.classify(more[:1])

    apart, together = in_turn(3, lambda: updated(1), lambda: updated(len(more)))
    print(f"random_ridge, 100 rows and an answer: {apart:.1f} s one by one, {together:.1f} at once")


def ranpac() -> None:
    def cpu_seconds(method: Ranpac, size: tuple[int, int, int], **config: object) -> float:
        (x, y), started = made_up(*size), time.process_time()
        spma_jax.fit(method, x, y, config=config)
        return time.process_time() - started

    few = cpu_seconds(Ranpac(), (400, 20, 4))
    task = cpu_seconds(Ranpac(balanced=False), (5000, 768, 10), calibrate=False)
    print(f"ranpac, CPU-seconds: {few:.1f} for 400 rows of 20, {task:.1f} for a CIFAR task's size")


def calls_and_commands() -> None:
    for size in _SIZES:
        (x, y), (more, labels) = made_up(*size), made_up(size[0] // 10, *size[1:], seed=1)
        with tempfile.TemporaryDirectory() as name:
            times = _times_of_calls(Path(name), x, y, more, labels)
        listed = ", ".join(f"{call} {spent:.2f}" for call, spent in times.items())
        print(f"seconds for {size[0]:,} rows of {size[1]}, then a tenth as many: {listed}")


def _times_of_calls(
    folder: Path, x: np.ndarray, y: np.ndarray, more: np.ndarray, labels: np.ndarray
) -> dict[str, float]:
    """Each is a first call, and so includes any compiling."""
    started, model = time.perf_counter(), spma_jax.fit(Lda(), x, y)
    times = {"fit": time.perf_counter() - started}
    for call in ("update", "evaluate", "embed"):
        times[call] = seconds(functools.partial(getattr(model, call), more, labels))
    np.savez(source := folder / "rows.npz", x_train=x, y_train=y, x_test=more, y_test=labels)
    heads = "--config=rows", "--config.methods=lda", f"--config.data.source={source}"
    commands = {
        "check": (source, f"--output={folder / 'sheet.png'}"),
        "train": (*heads, f"--workdir={folder / 'run'}"),
        "report": (folder / "run",),
    }
    return times | {
        f"spma-jax {n}": ours(folder, n, *words).seconds for n, words in commands.items()
    }


def side_by_side() -> None:
    def digits(jobs: int) -> tuple[float, list[float]]:
        with tempfile.TemporaryDirectory() as name:
            flags = "--config=digits_incremental", f"--workdir={name}/run", f"--jobs={jobs}"
            spent = ours(Path(name), "train", *flags).seconds
            runs = json.loads(Path(name, "run/results.json").read_text())["runs"]
        return spent, [run["metrics"]["a_last"] for run in runs]

    (alone, expected), (together, found) = digits(1), digits(2)
    if (gap := np.abs(np.subtract(found, expected)).max()) > _ROUNDING:
        sys.exit(f"with --jobs=2, a run's a_last differs by {gap:.3f}")
    times = f"{together:.0f} s with --jobs=2 against {alone:.0f} s, so {alone / together:.2f}"
    print(f"digits_incremental: {times}. a_last differs by up to {gap:.3f}")


def main() -> None:
    every = one_row, large_fit, small_updates, ranpac, calls_and_commands, side_by_side
    parts = {part.__name__: part for part in every}
    parser = argparse.ArgumentParser("python -m benchmarks.rows", description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    jax.config.update("jax_platforms", "cpu")
    for name in [only] if only else parts:
        parts[name]()


if __name__ == "__main__":
    main()
