"""Runs each side of each case in a process of its own, and times them in turn."""

import argparse
import contextlib
import importlib.util
import json
import logging
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import small_runs
from benchmarks.cases import CASES, EPOCHS_PER_REFRESH, Case, Side
from spma_jax.system.cpu_tuning import keep_freed_memory

ROUNDS = 15
TOLERANCE = 2e-3


@contextlib.contextmanager
def started(python: str, name: str, case: Case, folder: str) -> Iterator[Side]:
    command = [python, "-m", "benchmarks", "--serve", name, json.dumps(case), folder]
    # JAX would otherwise take most of a GPU that PyTorch needs too.
    choices = {"JAX_PLATFORMS": case.device, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | choices
    ) as process:
        yield Side(process)


def require_same_loss(ours: dict[str, float], theirs: dict[str, float]) -> None:
    for name, value in theirs.items():
        if not math.isclose(ours[name], value, rel_tol=TOLERANCE, abs_tol=1e-7):
            sys.exit(f"the two sides differ: {name} is {ours[name]}, and in PyTorch {value}")


def compare(case: Case, ours: Side, theirs: Side) -> float:
    """Prints one case's figures, and returns the speed of our step over PyTorch's."""
    require_same_loss(ours.greeting["terms"], theirs.greeting["terms"])
    rounds = [(ours.ask("step"), theirs.ask("step")) for _ in range(ROUNDS)]

    def medians(name: str) -> list[float]:
        return [statistics.median(a[name] for a in side) for side in zip(*rounds, strict=True)]

    step, torch_step = (spent / case.steps_at_once for spent in medians("seconds"))
    cores = [f"{busy:.1f}" for busy in medians("cores")]
    ratios = sorted(b["seconds"] / a["seconds"] for a, b in rounds)
    peak, torch_peak = (answer["peak"] / 1e9 for answer in rounds[-1])
    augment = statistics.median(ours.ask("augment")["seconds"] for _ in range(ROUNDS))
    print(
        f"{case.method}, width {case.width}, {case.rows} images a step, {case.precision} on "
        f"{ours.greeting['device']}, against PyTorch "
        f"{theirs.greeting['version']} ({theirs.greeting['layout']})\n"
        f"  images a second: {case.rows / step:.0f} against {case.rows / torch_step:.0f}, so "
        f"{torch_step / step:.2f} (single rounds {ratios[0]:.2f} to {ratios[-1]:.2f})\n"
        f"  compile: {ours.greeting['compile']:.1f} s\n"
        f"  busy cores: {' against '.join(cores)}\n"
        f"  peak host memory: {peak:.2f} against {torch_peak:.2f} GB, "
        f"so {peak / torch_peak:.2f}\n"
        f"  augmentation: {augment / step:.1%} of our step"
    )
    if case.method == "gatf":
        training = EPOCHS_PER_REFRESH * (case.images // case.batch_size) * step
        print(f"  anchor refresh: adds {ours.ask('refresh')['seconds'] / training:.1%}")
    if case.epochs:
        run, torch_run = (side.ask("whole_run")["seconds"] for side in (ours, theirs))
        print(f"  whole run: {run:.0f} s against {torch_run:.0f} s, so {torch_run / run:.2f}")
    return torch_step / step


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--serve", nargs=3, help=argparse.SUPPRESS)
    parser.add_argument(
        "--platform", choices=CASES, help="by default, cuda if JAX is installed for a GPU"
    )
    parser.add_argument(
        "--torch", default=sys.executable, metavar="PYTHON", help="an interpreter with PyTorch"
    )
    parser.add_argument(
        "--quick", action="store_true", help="time only the steps and single phases"
    )
    small_runs.add_sources(parser)
    arguments = parser.parse_args()
    if serve := arguments.serve:
        keep_freed_memory()  # on both sides, since PyTorch gains from it too
        logging.getLogger("absl").setLevel(logging.ERROR)
        name, case, folder = serve
        side = importlib.import_module(f"benchmarks.{name}_side")
        side.main(Case(*json.loads(case)), Path(folder))
        return
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    speeds = []
    has_gpu = shutil.which("nvidia-smi") and importlib.util.find_spec("jax_plugins")
    platform = arguments.platform or ("cuda" if has_gpu else "cpu")
    for case in CASES[platform]:
        with tempfile.TemporaryDirectory() as folder:
            with (
                started(sys.executable, "jax", case, folder) as ours,
                started(arguments.torch, "torch", case, folder) as theirs,
            ):
                speeds.append(compare(case, ours, theirs))
            if platform == "cpu" and case.epochs and not arguments.quick:
                small_runs.compare(case.method, arguments.sources, arguments.torch, Path(folder))
    if platform == "cpu" and not arguments.quick:
        torch = f"--torch={arguments.torch}"
        for name, *flags in (("pretrained", "--speed", torch), ("photos", torch), ("rows",)):
            subprocess.run([sys.executable, "-u", "-m", f"benchmarks.{name}", *flags], check=True)
    print(f"step speed over PyTorch: {statistics.geometric_mean(speeds):.2f}")


if __name__ == "__main__":
    main()
