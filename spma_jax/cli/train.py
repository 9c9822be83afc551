"""`spma-jax train`."""

import argparse
import os
from typing import Any

from spma_jax.cli.shared import EXIT_USAGE, add_command, loading_jax, overrides, show
from spma_jax.experiment.config.choices import Choices
from spma_jax.experiment.config.loading import as_written, completed, override
from spma_jax.system.errors import UsageError

_DETERMINISTIC = "--xla_gpu_deterministic_ops=true"


def add_commands(commands: Any) -> None:
    epilog = "Override any field with --config.FIELD=VALUE, as in --config.seeds=7,8,9."
    parser = add_command(commands, train, epilog)
    parser.add_argument(
        "--config",
        required=True,
        help="a built-in name such as cifar10_shift or a .py file, with any variant, as in :small",
    )
    parser.add_argument("--workdir", required=True, help="a folder or gs://BUCKET/FOLDER")
    parser.add_argument(
        "--deterministic", action="store_true", help="use only repeatable GPU kernels"
    )
    several = parser.add_argument_group("several hosts", "Run the same command on each.")
    several.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    several.add_argument("--num-processes", type=int, metavar="N")
    several.add_argument("--process-id", type=int, metavar="I", help="from 0 to N - 1")
    several.add_argument(
        "--cluster", choices=("slurm", "gcetpu", "gketpu"), help="detect those three from a cluster"
    )


def train(arguments: argparse.Namespace) -> None:
    """Train or resume a config, print its table and write its report."""
    if not arguments.workdir:
        raise UsageError("--workdir is empty")
    place = arguments.coordinator, arguments.num_processes, arguments.process_id
    several_hosts = _wants_several_hosts(arguments, place)
    if arguments.deterministic:
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {_DETERMINISTIC}".strip()
    with loading_jax():
        from spma_jax.experiment.report.tables import results_table
        from spma_jax.experiment.runner import launch_run
        from spma_jax.system import hosts
    config = as_written(arguments.config)
    # Taken before the config is completed, to tell a file's own fields from the defaults.
    written, flags = config.to_dict(), dict(overrides(arguments.overrides))
    config = completed(config)
    for path, text in flags.items():
        override(config, path, text)
    if several_hosts:
        hosts.join(*place, arguments.cluster)
    with hosts.leaving_after_a_lone_fault(EXIT_USAGE):
        choices = hosts.on_all(lambda: Choices.of(config, written, flags))
        outcome = launch_run(config, arguments.workdir, choices)
    if hosts.is_leader() and outcome.results["runs"]:
        show(results_table(outcome.results["runs"]))
    outcome.raise_if_failed()


def _wants_several_hosts(arguments: argparse.Namespace, place: tuple[Any, ...]) -> bool:
    given = [value is not None for value in place]
    if any(given) and not all(given) and not arguments.cluster:
        raise UsageError("--coordinator, --num-processes and --process-id go together")
    if given[0] and not arguments.coordinator.rpartition(":")[2].isdigit():
        raise UsageError(f"--coordinator must be HOST:PORT, got {arguments.coordinator!r}")
    return any(given) or bool(arguments.cluster)
