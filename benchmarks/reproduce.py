"""Runs the full-size experiments, most important first, and writes their tables into a page.

Stop it at any time, and repeat it to carry on. Any other flag goes to `spma-jax train`.
"""

import argparse
import json
import re
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from spma_jax import cli

PAGE = Path(__file__).parents[1] / "docs" / "full_size.md"
_HEADING = "# Full-size results\n\nWritten by `make reproduce`."


class Experiment(NamedTuple):
    title: str
    config: str

    @property
    def data_set(self) -> str:
        return self.config.rpartition("_")[0]


EXPERIMENTS = {
    "cifar10": Experiment("SPMA on CIFAR-10", "cifar10_shift"),
    "cifar100": Experiment("GATF on CIFAR-100, 10 tasks", "cifar100_incremental"),
    "baselines10": Experiment("All methods on CIFAR-10", "cifar10_shift:baselines"),
    "baselines100": Experiment("All methods on CIFAR-100", "cifar100_incremental:baselines"),
    "ablation": Experiment("GATF's ablation", "cifar100_incremental:ablation"),
    "cifar100_20": Experiment("GATF on CIFAR-100, 20 tasks", "cifar100_incremental:twenty"),
    "tiny_shift": Experiment("SPMA on Tiny-ImageNet", "tiny_imagenet_shift:baselines"),
    "tiny": Experiment("Tiny-ImageNet, 10 tasks", "tiny_imagenet_incremental:baselines"),
    "cub200": Experiment("CUB-200, 10 tasks", "cub200_incremental:baselines"),
    "imagenet100": Experiment("ImageNet-100, 10 tasks", "imagenet100_incremental:baselines"),
    "tiny_20": Experiment("Tiny-ImageNet, 20 tasks", "tiny_imagenet_incremental:twenty,baselines"),
    "cub200_20": Experiment("CUB-200, 20 tasks", "cub200_incremental:twenty,baselines"),
    "imagenet100_20": Experiment(
        "ImageNet-100, 20 tasks", "imagenet100_incremental:twenty,baselines"
    ),
}
# The others cannot be downloaded, and run only if --source or --only names them.
_FROM_TFDS = ("cifar10", "cifar100")
_LARGER = ("tiny", "cub200", "imagenet100", "tiny_20", "cub200_20", "imagenet100_20")
# One seed of each headline table comes first. No flags means all of the config's runs.
ORDER: tuple[tuple[str, ...], ...] = (
    ("cifar10",),
    ("cifar100", "--config.seeds=1", "--config.methods=gatf"),
    ("cifar100", "--config.seeds=1"),
    ("cifar10", "--config.seeds=7,8,9,10,11"),
    ("baselines10", "--config.seeds=7,8,9"),
    ("baselines100", "--config.seeds=1"),
    ("cifar100",),
    ("baselines100",),
    ("ablation",),
    ("tiny_shift", "--config.methods=plain_ft,anchor_ce,er,spma_og"),
    ("cifar100_20",),
    *((name, "--config.methods=gatf,gatf_released,adagauss") for name in _LARGER),
    *((name,) for name in ("tiny_shift", *_LARGER)),
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--runs", type=Path, required=True, help="the folder for the workdirs")
    parser.add_argument("--page", type=Path, default=PAGE, help="the Markdown page to rewrite")
    parser.add_argument("--only", nargs="+", choices=EXPERIMENTS)
    parser.add_argument(
        "--source",
        action="append",
        default=[],
        metavar="SET=SOURCE",
        help="local data, as in cifar10=cifar10.npz",
    )
    arguments, overrides = parser.parse_known_args(argv)
    sources = dict(source.partition("=")[::2] for source in arguments.source)
    data_sets = {experiment.data_set for experiment in EXPERIMENTS.values()}
    if unknown := sources.keys() - data_sets:
        parser.error(f"--source names {unknown.pop()!r}, which is not in {sorted(data_sets)}")
    for name, *selection in ORDER:
        experiment, workdir = EXPERIMENTS[name], arguments.runs / name
        has_data = experiment.data_set in (*_FROM_TFDS, *sources)
        if not (name in arguments.only if arguments.only else has_data):
            continue
        flags = [f"--config={experiment.config}"]
        local = [
            f"--config.data.source={s}" for n, s in sources.items() if n == experiment.data_set
        ]
        code = cli.main(["train", f"--workdir={workdir}", *flags, *selection, *local, *overrides])
        # After a refusal, the workdir may hold other settings than these.
        if code != cli.EXIT_USAGE and (workdir / "results.json").exists():
            rewrite(arguments.page, experiment.title, section(workdir, [*flags, *overrides]))
        if code:
            return code
    return 0


def section(workdir: Path, flags: Sequence[str]) -> str:
    # Only now, since the command sets up the compilation cache before JAX loads.
    from spma_jax.experiment.pool import by_method
    from spma_jax.experiment.report.tables import results_table, training_seconds

    runs = json.loads((workdir / "results.json").read_bytes())["runs"]
    record = json.loads((workdir / "config.json").read_bytes())
    environments, source = record["environments"], Path(record["config"]["data"]["source"]).name
    setups = {
        f"{len(e['hardware']['devices'])} x {e['hardware']['devices'][0]} "
        f"with JAX {e['versions']['jax']}"
        for e in environments
    }
    seconds = {name: list(map(training_seconds, group)) for name, group in by_method(runs).items()}
    times = ", ".join(f"`{name}` {statistics.median(s):.0f}" for name, s in seconds.items())
    return (
        f"`{' '.join(flags)}` on {source}, in {runs[0]['precision']} on "
        f"{' and '.join(sorted(setups))}.\n\n"
        f"{results_table(runs)}\n\n"
        f"Median seconds to train a seed, its teacher or first task included: {times}."
    )


def rewrite(page: Path, title: str, body: str) -> None:
    """Replaces the section of that title, or adds it. All others stay as they are."""
    sections = re.split(r"(?m)^(?=## )", page.read_text("utf-8") if page.exists() else _HEADING)
    by_heading = {text.partition("\n")[0]: text.strip() for text in sections if text}
    by_heading[f"## {title}"] = f"## {title}\n\n{body}"
    draft = page.with_suffix(".tmp")
    draft.write_text("\n\n".join(by_heading.values()) + "\n", "utf-8")
    draft.replace(page)


if __name__ == "__main__":
    sys.exit(main())
