"""`spma-jax export`, `predict` and `update`."""

import argparse
from pathlib import Path
from typing import Any

from spma_jax.cli.shared import add_command, as_path, loading_jax, overrides, say, show
from spma_jax.experiment.report.formats import csv_text, markdown_text
from spma_jax.system.errors import UsageError
from spma_jax.system.outputs import require_writable, write_output


def add_commands(commands: Any) -> None:
    exporting = add_command(commands, export)
    exporting.add_argument("workdir", metavar="WORKDIR")
    exporting.add_argument("--method", help="if there are several; after a shift, also `teacher`")
    exporting.add_argument("--seed", type=int, help="if there are several")
    exporting.add_argument("--task", type=int, metavar="N", help="after that task; see keep_tasks")
    exporting.add_argument("--output", required=True, type=as_path, metavar="MODEL")
    exporting.add_argument(
        "--no-anchors",
        action="store_true",
        help="keep no examples for an update to replay",
    )

    predicting = add_model_command(commands, predict)
    predicting.add_argument(
        "images", nargs="+", metavar="IMAGE", help="a file, a folder, or an .npy file of inputs"
    )
    predicting.add_argument(
        "--output", type=as_path, metavar="CSV", help="by default, it is printed"
    )
    predicting.add_argument("--top", type=int, metavar="K", help="K rows each, with probabilities")
    predicting.add_argument("--reject", action="store_true", help="no label if no class fits")

    epilog = "Override a training field with --config.FIELD=VALUE, as in --config.epochs=20."
    updating = add_model_command(commands, update, epilog)
    updating.add_argument("--data", required=True, metavar="SOURCE", help="as for data.source")
    updating.add_argument("--output", required=True, type=as_path, metavar="NEW_MODEL")
    updating.add_argument(
        "--check",
        action="append",
        default=[],
        metavar="SOURCE",
        help="earlier data, which is scored too and never learned from",
    )


def add_model_command(commands: Any, execute: Any, epilog: str | None = None) -> Any:
    """Adds a command that opens a model, and so may need the user's code."""
    parser = add_command(commands, execute, epilog)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--factory", metavar="FILE.py:FUNCTION", help="for a backbone of your own")
    parser.add_argument("--method", metavar="FILE.py:NAME", help="for a method of your own")
    return parser


def export(arguments: argparse.Namespace) -> None:
    """Write one finished run of a workdir as a model file."""
    with loading_jax():
        from spma_jax.experiment.export import export as from_workdir
    model = from_workdir(arguments.workdir, arguments.method, arguments.seed, arguments.task)
    if arguments.no_anchors:
        model = model.without_examples()
    model.write(arguments.output, repeats=True)
    describe(model, arguments.output)


def predict(arguments: argparse.Namespace) -> None:
    """Classify images, into a CSV with the columns path, label and score."""
    with loading_jax():
        from spma_jax.model.predict import predict as classify
    output = arguments.output
    seen = output and require_writable(output, "predict")
    if (top := arguments.top) is not None and top < 1:
        raise UsageError(f"--top must be at least 1, got {top}")
    found = classify(load(arguments), arguments.images, top or 0, arguments.reject)
    text = csv_text([("path", "label", "score", *("probability", "rank") * bool(top)), *found.rows])
    if output and found.rows:
        write_output(output, text, "predict", seen)
    elif found.rows:
        show(text.removesuffix("\n"))
    if found.failures:
        count = sum(not top or row[-1] == 1 for row in found.rows)
        summary = f"{count} classified, and {len(found.failures)} not:"
        raise UsageError("\n  ".join([summary, *found.failures]))


def update(arguments: argparse.Namespace) -> None:
    """Teach a model new classes (GATF) or a new domain (SPMA), into a new file."""
    with loading_jax():
        from spma_jax.model.labelled import Labelled
        from spma_jax.model.update import update as teach
    changes = list(overrides(arguments.overrides))
    old, output = load(arguments), arguments.output
    new, checks = teach(old, Labelled(arguments.data), output, changes, arguments.check)
    describe(new.file, output)
    if Path(f"{output}.work").exists():
        say(f"Its logs in {output}.work may now be deleted.")
    rows = [
        (score.source, score.images, f"{score.before:.3f}", f"{score.after:.3f}")
        for check in checks
        for score in check.scores(old, new)
    ]
    show(markdown_text([("Data", "Images", "Accuracy before", "Accuracy after"), *rows]))


def load(arguments: argparse.Namespace) -> Any:
    from spma_jax.model.loaded import Loaded
    from spma_jax.storage.model_file import read_model_file

    return Loaded(read_model_file(arguments.model), arguments.factory, arguments.method)


def describe(model: Any, path: Path) -> None:
    say(f"wrote {path}: {len(model.class_names)} classes in {path.stat().st_size / 1e6:.1f} MB.")
    held = [f"{model.stored_examples} training examples for replay"] * bool(model.stored_examples)
    held += ["the digests by which it knows its examples"] * bool(model.learned)
    if held:
        say(f"wrote {path}.private: {', and '.join(held)}. Keep it to yourself.")
