"""`spma-jax evaluate`, `inspect`, `embed`, `edit` and `convert`."""

import argparse
import io
import json
from typing import Any

from spma_jax.cli.models import add_model_command, describe, load
from spma_jax.cli.shared import add_command, as_path, loading_jax, say, show
from spma_jax.experiment.report.formats import markdown_text
from spma_jax.system.outputs import require_writable, write_output


def add_commands(commands: Any) -> None:
    evaluating, embedding = (add_model_command(commands, each) for each in (evaluate, embed))
    for parser in (evaluating, embedding):
        parser.add_argument("--data", required=True, metavar="SOURCE", help="as for data.source")
    evaluating.add_argument("--output", type=as_path, metavar="FILE.json")
    evaluating.add_argument("--report", type=as_path, metavar="FILE.html", help="shows mistakes")
    embedding.add_argument("--output", required=True, type=as_path, metavar="FILE.npz")

    inspecting = add_command(commands, inspect)
    inspecting.add_argument("model", metavar="MODEL")
    inspecting.add_argument("--json", action="store_true")

    editing = add_model_command(commands, edit)
    editing.add_argument("--remove", action="append", default=[], metavar="NAME")
    editing.add_argument("--rename", action="append", default=[], nargs=2, metavar=("OLD", "NEW"))
    editing.add_argument(
        "--calibrate", metavar="SOURCE", help="images that it has not learned from"
    )
    editing.add_argument("--output", required=True, type=as_path, metavar="NEW_MODEL")

    converting = add_model_command(commands, convert)
    converting.add_argument("--to", required=True, choices=("onnx", "stablehlo"))
    converting.add_argument("--output", required=True, type=as_path, metavar="FILE")


def evaluate(arguments: argparse.Namespace) -> None:
    """Score a model on the examples that it has not learned: a source's test set, or else all."""
    with loading_jax():
        from spma_jax.model.evaluate import Evaluation
        from spma_jax.model.labelled import Labelled
    paths = arguments.output, arguments.report
    seen = {path: require_writable(path, "evaluate") for path in paths if path}
    found = Evaluation.of(load(arguments), Labelled(arguments.data))
    figures = found.figures
    for name in ("accuracy", "balanced_accuracy", "calibration_error"):
        if figures[name] is not None:
            show(f"{name}: {figures[name]:.3f}, of {figures['images']} images")
    classes = [
        (n, c["images"], _share(c["recall"]), _share(c["precision"]))
        for n, c in figures["classes"].items()
    ]
    _table(("Class", "Images", "Recall", "Precision"), classes)
    _table(("Label", "Taken for", "Images"), [[*pair.values()] for pair in figures["confusions"]])
    _table(("Unknown to the model", "Images"), [*figures["unknown_classes"].items()])
    if path := arguments.output:
        text = json.dumps({"format_version": 1} | figures, indent=2)
        write_output(path, text, "evaluate", seen[path])
    if path := arguments.report:
        write_output(path, found.page(), "evaluate", seen[path])


def inspect(arguments: argparse.Namespace) -> None:
    """Say what a model file holds."""
    from spma_jax.storage import header

    found = header.inspect(arguments.model)
    if arguments.json:
        return show(json.dumps(found, indent=2))
    columns = [found.pop(name) for name in ("class_names", "image_counts", "added_in_update")]
    found["versions"] = ", ".join(f"{name} {value}" for name, value in found["versions"].items())
    for name, value in found.items():
        show(f"{name}: {_recorded(value)}")
    rows = [[*map(_recorded, row)] for row in zip(*columns, strict=True)]
    _table(("class_names", "Images", "Added in update"), rows)


def embed(arguments: argparse.Namespace) -> None:
    """Write the features, labels and paths of a source's images to an .npz file."""
    with loading_jax():
        import numpy as np

        from spma_jax.model.evaluate import embed as features_of
        from spma_jax.model.labelled import Labelled
    seen = require_writable(arguments.output, "embed")
    arrays: Any = features_of(load(arguments), Labelled(arguments.data))
    np.savez(content := io.BytesIO(), format_version=1, **arrays)
    write_output(arguments.output, content.getvalue(), "embed", seen)
    say(f"wrote {arguments.output}: features of shape {arrays['features'].shape}.")


def edit(arguments: argparse.Namespace) -> None:
    """Remove or rename classes, or calibrate a model, into a new file."""
    with loading_jax():
        from spma_jax.model.edit import edit as change
        from spma_jax.model.labelled import Labelled
    data = Labelled(arguments.calibrate) if arguments.calibrate else None
    model = change(load(arguments), arguments.remove, arguments.rename, data)
    model.write(arguments.output)
    describe(model, arguments.output)


def convert(arguments: argparse.Namespace) -> None:
    """Write a model as one ONNX or StableHLO file, from uint8 images to scores."""
    with loading_jax():
        from spma_jax.model.convert import convert as write
    paths = " and ".join(map(str, write(model := load(arguments), arguments.to, arguments.output)))
    shape = ", ".join(map(str, model.batch_shape))
    say(f"wrote {paths}, for {model.batch_type} inputs of shape (batch, {shape}).")


def _table(heading: tuple[str, ...], rows: list[Any]) -> None:
    if rows:
        show(f"\n{markdown_text([heading, *rows])}")


def _share(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"


def _recorded(value: Any) -> Any:
    return "not recorded" if value is None else value
