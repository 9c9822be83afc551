"""The commands that write or use a model file."""

import io
import json
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from spma_jax.cli.shared import Integer, LocalPath, Overrides, loading_jax, say, show
from spma_jax.experiment.report.formats import csv_text, markdown_text
from spma_jax.system.errors import UsageError
from spma_jax.system.outputs import require_writable, write_output

if TYPE_CHECKING:
    from spma_jax.model.loaded import Loaded
    from spma_jax.storage.model_file import ModelFile

Source = Annotated[str, Parameter(metavar="SOURCE", help="As for data.source.")]


@Parameter(name="*")
@dataclass(frozen=True)
class ModelFlags:
    """Names a model file, and any code of the user's that it needs.

    Attributes:
      factory: FILE.py:FUNCTION, for a backbone of your own.
      method: FILE.py:NAME, for a method of your own.
    """

    model: str
    _: KW_ONLY
    factory: str | None = None
    method: str | None = None

    def load(self) -> "Loaded":
        from spma_jax.model.loaded import Loaded
        from spma_jax.storage.model_file import read_model_file

        return Loaded.open(read_model_file(self.model), self.factory, self.method)


def export(
    workdir: str,
    /,
    *,
    output: LocalPath,
    method: str | None = None,
    seed: Integer | None = None,
    task: Integer | None = None,
    no_anchors: bool = False,
) -> None:
    """Write one finished run of a workdir as a model file.

    Args:
      method: If there are several. After a shift, also `teacher`.
      seed: If there are several.
      task: Take the model after that task. See keep_tasks.
      no_anchors: Keep no examples for an update to replay.
    """
    with loading_jax():
        from spma_jax.experiment.export import model_file
    model = model_file(workdir, method, seed, task)
    if no_anchors:
        model = model.without_examples()
    model.write(output, repeats=True)
    _describe(model, output)


def predict(
    model: ModelFlags,
    images: list[str],
    *,
    output: LocalPath | None = None,
    top: Integer | None = None,
    reject: bool = False,
) -> None:
    """Classify images, into a CSV with the columns path, label and score.

    Args:
      images: Files, folders, or .npy files of inputs.
      output: The CSV file. By default, it is printed.
      top: Give so many rows for each image, with probabilities.
      reject: Give no label if no class fits.
    """
    with loading_jax():
        from spma_jax.model.predict import predict as classify
    seen = require_writable(output, "predict") if output else None
    if top is not None and top < 1:
        raise UsageError(f"--top must be at least 1, got {top}")
    found = classify(model.load(), images, top or 0, reject)
    heading = ["path", "label", "score"]
    if top:
        heading += ["probability", "rank"]
    text = csv_text([heading, *found.rows])
    if output and found.rows:
        write_output(output, text, "predict", seen)
    elif found.rows:
        show(text.removesuffix("\n"))
    if found.failures:
        count = sum(not top or row[-1] == 1 for row in found.rows)
        summary = f"{count} classified, and {len(found.failures)} not:"
        raise UsageError("\n  ".join([summary, *found.failures]))


def update(
    model: ModelFlags,
    *,
    data: Source,
    output: LocalPath,
    overrides: Overrides,
    check: Sequence[str] = (),
) -> None:
    """Teach a model new classes (GATF) or a new domain (SPMA), into a new file.

    Override a training field with --config.FIELD=VALUE, as in --config.epochs=20.

    Args:
      check: A source of earlier data, which is scored too and never learned from.
    """
    with loading_jax():
        from spma_jax.model.labelled import Labelled
        from spma_jax.model.update import update as teach
        from spma_jax.settings.fields import Text
    old = model.load()
    new, checks = teach(
        old, Labelled(data), output, {path: Text(text) for path, text in overrides}, check
    )
    _describe(new.file, output)
    if Path(f"{output}.work").exists():
        say(f"Its logs in {output}.work may now be deleted.")
    rows = [
        (score.source, score.images, f"{score.before:.3f}", f"{score.after:.3f}")
        for each in checks
        for score in each.scores(old, new)
    ]
    show(markdown_text([("Data", "Images", "Accuracy before", "Accuracy after"), *rows]))


def evaluate(
    model: ModelFlags,
    *,
    data: Source,
    output: LocalPath | None = None,
    report: LocalPath | None = None,
) -> None:
    """Score a model on the examples that it has not learned: a source's test set, or else all.

    Args:
      output: A .json file for the figures.
      report: An .html file that shows the mistakes.
    """
    with loading_jax():
        from spma_jax.model.evaluate import Evaluation
        from spma_jax.model.labelled import Labelled
    seen = {path: require_writable(path, "evaluate") for path in (output, report) if path}
    found = Evaluation.of(model.load(), Labelled(data))
    figures = found.figures
    for name in ("accuracy", "balanced_accuracy", "calibration_error"):
        if figures[name] is not None:
            show(f"{name}: {figures[name]:.3f}, of {figures['images']} images")
    classes = [
        (name, scores["images"], _share(scores["recall"]), _share(scores["precision"]))
        for name, scores in figures["classes"].items()
    ]
    _table(("Class", "Images", "Recall", "Precision"), classes)
    _table(("Label", "Taken for", "Images"), [[*pair.values()] for pair in figures["confusions"]])
    _table(("Unknown to the model", "Images"), [*figures["unknown_classes"].items()])
    if output:
        text = json.dumps({"format_version": 1} | figures, indent=2)
        write_output(output, text, "evaluate", seen[output])
    if report:
        write_output(report, found.page(), "evaluate", seen[report])


def inspect(model: str, /, *, as_json: Annotated[bool, Parameter("--json")] = False) -> None:
    """Say what a model file holds."""
    from spma_jax.storage import header

    found = header.inspect(model)
    if as_json:
        return show(json.dumps(found, indent=2))
    columns = [found.pop(name) for name in ("class_names", "image_counts", "added_in_update")]
    found["versions"] = ", ".join(f"{name} {value}" for name, value in found["versions"].items())
    for name, value in found.items():
        show(f"{name}: {_recorded(value)}")
    rows = [[*map(_recorded, row)] for row in zip(*columns, strict=True)]
    _table(("class_names", "Images", "Added in update"), rows)


def embed(model: ModelFlags, *, data: Source, output: LocalPath) -> None:
    """Write the features, labels and paths of a source's images to an .npz file."""
    with loading_jax():
        import numpy as np

        from spma_jax.model.evaluate import embed as features_of
        from spma_jax.model.labelled import Labelled
    seen = require_writable(output, "embed")
    arrays: dict[str, Any] = features_of(model.load(), Labelled(data))
    content = io.BytesIO()
    np.savez(content, format_version=1, **arrays)
    write_output(output, content.getvalue(), "embed", seen)
    say(f"wrote {output}: features of shape {arrays['features'].shape}.")


def edit(
    model: ModelFlags,
    *,
    output: LocalPath,
    remove: Sequence[str] = (),
    rename: Annotated[Sequence[tuple[str, str]], Parameter(metavar="OLD NEW")] = (),
    calibrate: str | None = None,
) -> None:
    """Remove or rename classes, or calibrate a model, into a new file.

    Args:
      remove: A class's name. Repeat the flag for several.
      calibrate: A source of images that the model has not learned from.
    """
    with loading_jax():
        from spma_jax.model.edit import edit as change
        from spma_jax.model.labelled import Labelled
    data = Labelled(calibrate) if calibrate else None
    edited = change(model.load(), remove, rename, data)
    edited.write(output)
    _describe(edited, output)


def convert(model: ModelFlags, *, to: Literal["onnx", "stablehlo"], output: LocalPath) -> None:
    """Write a model as one ONNX or StableHLO file, from uint8 images to scores."""
    with loading_jax():
        from spma_jax.model.convert import convert as write
    loaded = model.load()
    paths = " and ".join(map(str, write(loaded, to, output)))
    shape = ", ".join(map(str, loaded.form.batch_shape))
    say(f"wrote {paths}, for {loaded.form.batch_type} inputs of shape (batch, {shape}).")


COMMANDS = (export, predict, update, evaluate, inspect, embed, edit, convert)


def _describe(model: "ModelFile", path: Path) -> None:
    """Says what the model's two files hold."""
    say(f"wrote {path}: {len(model.class_names)} classes in {path.stat().st_size / 1e6:.1f} MB.")
    private = []
    if model.stored_examples:
        private.append(f"{model.stored_examples} training examples for replay")
    if model.learned:
        private.append("the digests by which it knows its examples")
    if private:
        say(f"wrote {path}.private: {', and '.join(private)}. Keep it to yourself.")


def _table(heading: tuple[str, ...], rows: Sequence[Sequence[object]]) -> None:
    if rows:
        show(f"\n{markdown_text([heading, *rows])}")


def _share(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"


def _recorded(value: object) -> object:
    return "not recorded" if value is None else value
