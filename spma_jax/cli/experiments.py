"""The commands for data and experiments: `check`, `train`, `fields`, `report` and `cache`."""

import functools
import os
import textwrap
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from spma_jax.cli.process import set_up_process
from spma_jax.cli.shared import EXIT_USAGE, Integer, LocalPath, Overrides, loading_jax, say, show
from spma_jax.experiment.report.formats import markdown_text
from spma_jax.experiment.report.saving import PAGE, require_page_writable
from spma_jax.system import caches
from spma_jax.system.cpu_tuning import dispatch_on_calling_thread
from spma_jax.system.errors import UsageError, unknown
from spma_jax.system.files import location
from spma_jax.system.outputs import require_writable, write_output

if TYPE_CHECKING:
    from ml_collections import ConfigDict

_DETERMINISTIC = "--xla_gpu_deterministic_ops=true"
_Labels = Literal["checked", "distinct", "verbatim"]
_Caches = Annotated[list[str], Parameter(choices=("all", *caches.KINDS), consume_multiple=(0, 1))]


def check(
    source: str,
    /,
    *,
    output: LocalPath = Path("contact_sheet.png"),
    pixel_range: Annotated[str, Parameter("--config.data.pixel_range", metavar="LOW,HIGH")] = "",
    labels: Annotated[_Labels, Parameter("--config.data.labels")] = "checked",
) -> None:
    """Say how a source of data is read, name its duplicates, and draw some of its images.

    It prints the classes with their counts, the input's shape, where the test set comes from and
    what was skipped. The picture has ten images of each of the first 60 classes.

    Args:
      source: A folder, an archive, a table, an .npz file, tfds:NAME or digits.
      output: The picture, by default contact_sheet.png.
      pixel_range: The values of black and white, in images of over 8 bits.
      labels: `distinct` accepts labels that look like a typing error, such as A beside a.
    """
    with loading_jax():
        from spma_jax.data import overview
        from spma_jax.data.readers.text_tables import holds_texts
        from spma_jax.data.sources import read_images
        from spma_jax.settings.fields import Text, changed
        from spma_jax.settings.run import DataSettings
    seen = require_writable(output, "check")
    # Copies stay in the test set, so that they can be named.
    settings = DataSettings(source=source, labels=labels, group_equal=False)
    settings = changed(settings, {"pixel_range": Text(pixel_range)}, "data.")
    has_texts = holds_texts(Path(os.path.expanduser(source)))
    domain = read_images(settings, "imagenet", overview.text_digests if has_texts else None)
    groups = overview.duplicates(domain)
    lines = [overview.understood(domain, None), f"Equal across classes or splits: {len(groups)}"]
    lines += [f"  {' = '.join(group)}" for group in groups]
    show("\n".join(lines))
    if len(domain.input_shape) == 3:
        write_output(output, overview.contact_sheet(domain), "check", seen)
        say(f"wrote {output}")


def train(
    *,
    config: str,
    workdir: str,
    overrides: Overrides,
    jobs: Integer = 1,
    deterministic: bool = False,
    coordinator: str | None = None,
    num_processes: Integer | None = None,
    process_id: Integer | None = None,
    cluster: Literal["slurm", "gcetpu", "gketpu"] | None = None,
) -> None:
    """Train or resume a config, print its results and write WORKDIR/report.html.

    Set any field with --config.FIELD=VALUE, as in --config.seeds=7,8,9. To list the fields, run
    `spma-jax fields CONFIG`. To list the built-in configs, run `spma-jax fields`.

    Args:
      config: A built-in name such as photos, or a .py file. It may end in a variant, as in
        cifar10_shift:small.
      workdir: The folder for the results and checkpoints, or gs://BUCKET/FOLDER.
      jobs: Train so many runs side by side, each on its part of the cores and on one GPU.
      deterministic: Use only GPU kernels that repeat exactly, which can be slower.
      coordinator: With several hosts, the HOST:PORT where process 0 listens.
      num_processes: With several hosts, how many processes run this same command.
      process_id: With several hosts, this process's number, from 0.
      cluster: Take those three from a cluster. Without it, none is looked for.
    """
    if not workdir:
        raise UsageError("--workdir is empty")
    given = [value is not None for value in (coordinator, num_processes, process_id)]
    if any(given) and not all(given) and not cluster:
        raise UsageError("--coordinator, --num-processes and --process-id go together")
    if coordinator is not None and not coordinator.rpartition(":")[2].isdigit():
        raise UsageError(f"--coordinator must be HOST:PORT, got {coordinator!r}")
    if jobs < 1:
        raise UsageError(f"--jobs must be at least 1, got {jobs}")
    if jobs > 1:  # The first process to start would otherwise take most of each GPU.
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if deterministic:
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {_DETERMINISTIC}".strip()
    with loading_jax():
        from spma_jax.experiment.choices import Choices
        from spma_jax.experiment.report.tables import results_table
        from spma_jax.experiment.runner import launch_run
        from spma_jax.experiment.workers import Workers
        from spma_jax.system import hosts
    given, written = _with_overrides(config, flags := dict(overrides))
    workers = Workers(jobs, functools.partial(_in_a_worker, config, flags)) if jobs > 1 else None
    if coordinator or cluster:
        hosts.join(coordinator, num_processes, process_id, cluster)
    with hosts.leaving_after_a_lone_fault(EXIT_USAGE):
        choices = hosts.on_all(lambda: Choices.of(given, written, flags))
        outcome = launch_run(given, workdir, choices, workers=workers)
    if hosts.is_leader() and outcome.results["runs"]:
        show(results_table(outcome.results["runs"]))
    outcome.raise_if_failed()


def _with_overrides(config: str, flags: Mapping[str, str]) -> tuple["ConfigDict", dict[str, Any]]:
    """Returns the completed config, and the values that its file sets."""
    from spma_jax.experiment.config.loading import as_written, completed, override

    given = as_written(config)
    written, given = given.to_dict(), completed(given)
    for path, text in flags.items():
        override(given, path, text)
    return given, written


def _in_a_worker(config: str, flags: Mapping[str, str]) -> "ConfigDict":
    set_up_process("train", {})
    dispatch_on_calling_thread()
    return _with_overrides(config, flags)[0]


def fields(config: str | None = None, /) -> None:
    """List a config's fields with their values and meanings, or else the built-in configs.

    Of the presets, it shows those of the config's methods.

    Args:
      config: As for `train --config`.
    """
    with loading_jax():
        from spma_jax.experiment.config import descriptions
        from spma_jax.experiment.config.loading import get_config, to_settings
    if config is None:
        docstrings = descriptions.config_docstrings()
        entries = {name: text.splitlines()[0] for name, text in docstrings.items()}
    else:
        settings = to_settings(get_config(config))
        found = dict(descriptions.described_fields(settings))
        for preset in map(settings.preset_name, settings.methods):
            own = descriptions.described_preset(settings, preset)
            found |= {f"presets.{preset}.{name}": each for name, each in own.items()}
        entries = {f"{path}={value}": meaning for path, (value, meaning) in found.items()}
    for heading, text in entries.items():
        show(f"{heading}\n{textwrap.indent(textwrap.fill(text, 76), '    ')}")


def report(
    workdirs: list[str], /, *, output: str | None = None, against: str | None = None
) -> None:
    """Pool workdirs of one experiment into a page, with its tables and figures as files.

    Args:
      workdirs: One or more folders that `train` wrote.
      output: The folder to write to: by default the workdir, or ./report for several.
      against: The method to subtract from each of the others. Without it, the others are subtracted
        from the first of gatf_plus, gatf, spma_plus and spma_og that ran, or else from the first
        method.
    """
    with loading_jax():
        from spma_jax.experiment.pool import pools_by_split
        from spma_jax.experiment.report.page import write_report, write_reports
        from spma_jax.experiment.report.tables import failed_table, results_table, splits_table
    folder = location(output or ("report" if len(workdirs) > 1 else workdirs[0]))
    pools = pools_by_split(workdirs)
    for name, pooled in pools.items():
        if against and against not in pooled.methods:
            raise unknown("method for --against", against, pooled.methods)
        pools[name] = replace(pooled, against=against)
    if failed := [run for pooled in pools.values() for run in pooled.failed]:
        say(f"These runs failed, and are left out:\n{markdown_text(failed_table(failed).rows)}")
    if len(pools) > 1:
        write_reports(pools, folder)
        show(markdown_text(splits_table(pools).rows))
        return say(f"wrote {folder / 'tables'}, and a report of each split")
    (pooled,) = pools.values()
    write_report(pooled, folder, with_files=True, seen=require_page_writable(folder))
    show(results_table(pooled.runs))
    say(f"wrote {folder / PAGE}, with tables/ and figures/ beside it")


def cache(*, clear: _Caches | None = None) -> None:
    """Show or clear the caches of unpacked archives, compiled code, features and images.

    Args:
      clear: Empty one cache, or with no value all of them.
    """
    rows = []
    for kind in caches.KINDS:
        if clear is not None and (not clear or "all" in clear or kind in clear):
            caches.clear(kind)
        found = caches.entries(kind)
        rows.append((kind, len(found), f"{sum(entry.size for entry in found) / 1e6:,.1f}"))
    show(f"{caches.root()}, limited to {caches.limit_bytes() / 1e9:g} GB\n")
    show(markdown_text([("Cache", "Entries", "MB"), *rows]))


COMMANDS = (check, train, fields, report, cache)
