"""`spma-jax check`."""

import argparse
from typing import Any

from spma_jax.cli.shared import add_command, as_path, loading_jax, say, show
from spma_jax.system.outputs import require_writable, write_output


def add_commands(commands: Any) -> None:
    parser = add_command(commands, check)
    parser.add_argument("source", metavar="SOURCE", help="as for data.source")
    parser.add_argument("--output", type=as_path, default="contact_sheet.png", metavar="FILE.png")
    parser.add_argument("--config.data.pixel_range", dest="ends", default="", metavar="LOW,HIGH")
    parser.add_argument(
        "--config.data.labels",
        dest="labels",
        default="checked",
        choices=("checked", "distinct", "verbatim"),
    )


def check(arguments: argparse.Namespace) -> None:
    """Say how a source is read, name its duplicates, and draw some images of each class."""
    with loading_jax():
        from spma_jax.data import overview
        from spma_jax.data.sources import read_images
        from spma_jax.settings.fields import checked, field_types
        from spma_jax.settings.run import DataSettings
    seen = require_writable(arguments.output, "check")
    kind = field_types(DataSettings())["pixel_range"]
    ends = checked("data.pixel_range", arguments.ends, kind, from_text=True)
    # Copies stay in the test set, so that they can be named.
    settings = DataSettings(
        source=arguments.source, pixel_range=ends, labels=arguments.labels, group_equal=False
    )
    domain = read_images(settings, stem="imagenet")
    groups = overview.duplicates(domain)
    lines = [overview.understood(domain, None), f"Equal across classes or splits: {len(groups)}"]
    lines += [f"  {' = '.join(group)}" for group in groups]
    show("\n".join(lines))
    if len(domain.input_shape) == 3:
        write_output(arguments.output, overview.contact_sheet(domain), "check", seen)
        say(f"wrote {arguments.output}")
