"""Measures what a long sweep, or many updates in one process, keep of memory and of its maps."""

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

import spma_jax
from spma_jax.experiment.config.loading import override

MOST_GROWTH = 1.5  # from the tenth to the last
_SWEPT = {"rates": ("learning_rate", 1e-4, 1e-4), "widths": ("transport.expansion", 1, 1)}


def usage() -> tuple[float, int]:
    """Resident MB, and the number of memory maps. It needs Linux."""
    status = Path("/proc/self/status").read_text()
    resident = int(status.partition("VmRSS:")[2].split()[0]) / 1e3
    return resident, len(Path("/proc/self/maps").read_text().splitlines())


def run_gatf(workdir: str, fields: dict[str, str], callback: Callable[..., None] | None) -> None:
    config = spma_jax.get_config("digits_incremental")
    short = {"methods": "gatf", "seeds": "1", "epochs": "2", "num_tasks": "2"}
    for path, text in (short | {"transport.num_samples": "100"} | fields).items():
        override(config, path, text)
    spma_jax.run(config, workdir, callback=callback)


def sweep(workdir: str, kind: str, count: int) -> list[tuple[float, int]]:
    (path, first, step), readings = _SWEPT[kind], []
    grid = {f"sweep.grid.{path}": ",".join(str(first + step * n) for n in range(count))}
    run_gatf(workdir, grid, lambda event: readings.append(usage()) if "seed" in event else None)
    return readings


def updates(workdir: str, count: int) -> list[tuple[float, int]]:
    """Each brings a new class and another number of images, and so new shapes."""
    run_gatf(workdir, {}, None)
    model, rng, readings = spma_jax.export(workdir), np.random.RandomState(0), []
    for number in range(count):
        images = rng.randint(0, 256, (40 + number, 8, 8, 1)).astype(np.uint8)
        model = model.update(images, [f"class {number}"] * len(images))
        readings.append(usage())
    return readings


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.long_jobs", description=__doc__)
    parser.add_argument("kind", choices=(*_SWEPT, "updates"))
    parser.add_argument("count", type=int, help="at least 10")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as workdir:
        if arguments.kind == "updates":
            readings = updates(workdir, arguments.count)
        else:
            readings = sweep(workdir, arguments.kind, arguments.count)
    for number in sorted({*range(10, len(readings), 10), len(readings)}):
        print("after {}: {:.0f} MB in {} maps".format(number, *readings[number - 1]))
    if np.max(np.divide(readings[-1], readings[9])) > MOST_GROWTH:
        sys.exit(f"it ends with over {MOST_GROWTH} times what it had after the tenth")


if __name__ == "__main__":
    main()
