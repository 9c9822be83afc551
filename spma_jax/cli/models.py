"""`spma-jax export`, `predict` and `update`."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from spma_jax.cli.shared import add_command, loading_jax, overrides
from spma_jax.errors import UsageError
from spma_jax.report.formats import csv_text, markdown_text
from spma_jax.training.storage import write_whole


def add_commands(commands: Any) -> None:
    exporting = add_command(commands, export)
    exporting.add_argument("workdir", metavar="WORKDIR")
    exporting.add_argument("--method", help="if there are several; after a shift, also `teacher`")
    exporting.add_argument("--seed", type=int, help="if there are several")
    exporting.add_argument("--output", required=True, type=_path, metavar="MODEL")
    exporting.add_argument(
        "--no-anchors",
        action="store_true",
        help="leave stored images out; it then cannot be updated",
    )

    predicting = add_command(commands, predict)
    predicting.add_argument("model", metavar="MODEL")
    predicting.add_argument(
        "images", nargs="+", metavar="IMAGE", help="a file, a folder, or an .npy file of inputs"
    )
    predicting.add_argument("--output", type=_path, metavar="CSV", help="by default, it is printed")

    epilog = "Override a training field with --config.FIELD=VALUE, as in --config.epochs=20."
    updating = add_command(commands, update, epilog)
    updating.add_argument("model", metavar="MODEL")
    updating.add_argument("--data", required=True, metavar="SOURCE", help="as for data.source")
    updating.add_argument("--output", required=True, type=_path, metavar="NEW_MODEL")
    updating.add_argument(
        "--check",
        action="append",
        default=[],
        metavar="SOURCE",
        help="earlier data, whose test images are scored too and never learned from",
    )
    for parser in (predicting, updating):
        parser.add_argument(
            "--factory", metavar="FILE.py:FUNCTION", help="for a model with a backbone of your own"
        )
        parser.add_argument(
            "--method", metavar="FILE.py:NAME", help="for a model that your own method has trained"
        )


def export(arguments: argparse.Namespace) -> None:
    """Write one finished run of a workdir as a model file."""
    with loading_jax():
        from spma_jax.deploy.export import export as from_workdir
    model = from_workdir(arguments.workdir, arguments.method, arguments.seed)
    if arguments.no_anchors:
        model = model.without_examples()
    model.write(arguments.output)
    _describe(model, arguments.output)
    if model.stored_examples:
        _say("--no-anchors leaves them out.")


def predict(arguments: argparse.Namespace) -> None:
    """Classify images, into a CSV with the columns path, label and score."""
    with loading_jax():
        from spma_jax.deploy.predict import predict as classify
    output = arguments.output
    if output and output.exists() and not (output.is_file() and output.suffix.lower() == ".csv"):
        raise UsageError(f"{output} exists, and only a .csv file is replaced")
    found = classify(_load(arguments), arguments.images)
    text = csv_text([("path", "label", "score"), *found.rows])
    if output and found.rows:
        write_whole(output, text)
    elif found.rows:
        print(text.encode(errors="backslashreplace").decode(), end="")
    if found.failures:
        summary = f"{len(found.rows)} classified, and {len(found.failures)} not:"
        raise UsageError("\n  ".join([summary, *found.failures]))


def update(arguments: argparse.Namespace) -> None:
    """Teach a model new classes (GATF) or a new domain (SPMA), into a new file."""
    with loading_jax():
        from spma_jax.deploy.update import update as teach
    changes = list(overrides(arguments.overrides))
    output = arguments.output
    model, scores = teach(_load(arguments), arguments.data, output, changes, arguments.check)
    _describe(model, output)
    _say(f"Its checkpoints and logs in {output}.work may now be deleted.")
    rows = [(s.source, s.images, f"{s.before:.3f}", f"{s.after:.3f}") for s in scores]
    print(markdown_text([("Data", "Test images", "Accuracy before", "Accuracy after"), *rows]))


def _load(arguments: argparse.Namespace) -> Any:
    from spma_jax.deploy.model import Loaded
    from spma_jax.deploy.model_file import read_model_file

    return Loaded(read_model_file(arguments.model), arguments.factory, arguments.method)


def _describe(model: Any, path: Path) -> None:
    _say(f"wrote {path}: {len(model.class_names)} classes in {path.stat().st_size / 1e6:.1f} MB.")
    if model.stored_examples:
        _say(f"It contains {model.stored_examples} training images, which an update replays.")


def _say(message: str) -> None:
    print(message, file=sys.stderr)


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))
