"""Times one seed of a `:small` config from launch to exit, against the same run in PyTorch."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.launches import launch


class Paper(NamedTuple):
    config: str
    classes: int
    metrics: tuple[str, ...]


PAPERS = {
    "spma_og": Paper("cifar10_shift:small", 10, ("old_after", "new_after", "cka")),
    "gatf": Paper("cifar100_incremental:small", 20, ("a_last", "a_inc")),
}


def add_sources(parser: argparse.ArgumentParser, default: Sequence[str] = ("", "")) -> None:
    usual = " and ".join(filter(None, default)) or "noise"
    parser.add_argument(
        "--sources",
        nargs=2,
        default=default,
        metavar=("CIFAR10", "CIFAR100"),
        help=f"each as data.source takes it. By default, {usual}",
    )


def source_of(method: str, sources: Sequence[str]) -> str:
    return dict(zip(PAPERS, sources, strict=True))[method]


def train_command(method: str, source: str, workdir: Path, **fields: Any) -> list[str]:
    fields = {"methods": method, "seeds": 1, "data.source": source} | fields
    flags = [f"--config.{path}={value}" for path, value in fields.items()]
    config = f"--config={PAPERS[method].config}"
    return [sys.executable, "launch.py", config, f"--workdir={workdir}", *flags]


def described(method: str, metrics: dict[str, float]) -> str:
    return ", ".join(f"{name} {metrics[name]:.3f}" for name in PAPERS[method].metrics)


def first_run(workdir: Path) -> dict[str, Any]:
    return json.loads((workdir / "results.json").read_text())["runs"][0]


def compare(method: str, sources: Sequence[str], torch_python: str, folder: Path) -> None:
    """`folder` holds the untrained network that the step's comparison left there."""
    _write_problem(method, source_of(method, sources), folder)
    # PyTorch's run has no diagnostics, and ours starts with no compiled code.
    fields = {"diagnostics": False} if method == "gatf" else {}
    ours = train_command(method, str(folder / "small.npz"), folder / "run", **fields)
    spent, peak, _ = launch(
        ours, {"JAX_PLATFORMS": "cpu", "XDG_CACHE_HOME": str(folder / "caches")}
    )
    torch_spent, torch_peak, _ = launch([torch_python, "-m", "benchmarks.torch_small", str(folder)])
    theirs = json.loads((folder / "metrics.json").read_text())
    print(
        f"  {PAPERS[method].config}: {spent:.0f} s against {torch_spent:.0f} s, so "
        f"{torch_spent / spent:.2f}\n"
        f"    peak memory: {peak:.2f} against {torch_peak:.2f} GB, so {peak / torch_peak:.2f}\n"
        f"    {described(method, first_run(folder / 'run')['metrics'])}, against "
        f"{described(method, theirs)}",
        flush=True,
    )


def _write_problem(method: str, source: str, folder: Path) -> None:
    # PyTorch's interpreter imports this module too, and has none of these.
    from spma_jax.data.sources import read_images
    from spma_jax.experiment.config.loading import get_config, to_settings

    settings = to_settings(get_config(PAPERS[method].config))
    (folder / "settings.json").write_text(json.dumps(dataclasses.asdict(settings)))
    classes, data, rng = PAPERS[method].classes, settings.data, np.random.RandomState(0)
    domain = source and read_images(dataclasses.replace(data, source=source), "cifar")
    arrays: dict[str, Any] = {}
    for name, count in (("train", data.train_per_class), ("test", data.test_per_class)):
        if domain:
            split = getattr(domain, name)
            images, labels = np.asarray(split.inputs), split.labels
        else:
            labels = np.arange(classes * count) % classes
            images = rng.randint(0, 256, (len(labels), 32, 32, 3), dtype=np.uint8)
        arrays |= {f"x_{name}": images[labels < classes], f"y_{name}": labels[labels < classes]}
    np.savez(folder / "small.npz", **arrays)
