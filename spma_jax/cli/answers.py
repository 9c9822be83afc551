"""The commands that ask something of a model, and leave it as it is."""

import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from spma_jax.cli.model_flags import ModelFlags, Source
from spma_jax.cli.shared import Integer, LocalPath, loading_jax, say, show
from spma_jax.experiment.report.formats import csv_text, markdown_text
from spma_jax.system.errors import UsageError
from spma_jax.system.outputs import require_writable, write_output


def predict(
    model: ModelFlags,
    inputs: list[str],
    *,
    output: LocalPath | None = None,
    top: Integer | None = None,
    reject: bool = False,
    keep: float | None = None,
    page: LocalPath | None = None,
    copy_to: LocalPath | None = None,
) -> None:
    """Classify photos, texts or feature rows, into a CSV with the columns path, label and score.

    A text also gets the column text. A cell that a spreadsheet would take for a formula gets a
    leading apostrophe. An unreadable input is named in an error, after the others are written.

    Args:
      inputs: Photos, folders or .npy files. Texts come in a table, or one a line in a .txt file.
      output: The CSV file. By default, it is printed.
      top: Give so many classes for each input, with the further columns probability and rank.
      reject: Leave the label empty if no class fits. The column best_guess has the nearest.
      keep: Reject at the threshold that this fraction of known inputs pass. --reject takes 0.95.
      page: An .html file that shows up to about 2,000 inputs by class.
      copy_to: A folder to copy the photos into, by class, and rejected ones into _unknown. No file
        is moved or replaced: a name that is taken gets a number.
    """
    with loading_jax():
        from spma_jax.model import sorting
        from spma_jax.model.learning.calibration import KEPT_SHARE, required
        from spma_jax.model.predict import predict as classify
    seen = _writable("predict", output, page)
    if top is not None and top < 1:
        raise UsageError(f"--top must be at least 1, got {top}")
    if keep is not None and not 0 < keep <= 1:
        raise UsageError(f"--keep must be above 0 and at most 1, got {keep}")
    loaded, keep = model.load(), keep or (KEPT_SHARE if reject else None)
    if copy_to and not loaded.form.has_images:
        raise UsageError("--copy-to copies photos, and this model takes none. Try --page.")
    if top and not keep:
        required(loaded.calibration)  # Its absence or weakness shows once, and before any work.
    result = classify(loaded, inputs, top or 1, keep)
    if result.found:
        has_texts = bool(loaded.form.tokenizer)
        text = csv_text(result.table(is_ranked=bool(top), rejects=bool(keep), has_texts=has_texts))
        if output:
            write_output(output, text, "predict", seen[output])
            say(f"wrote {output}: {len(result.found):,} inputs classified.")
        else:
            show(text.removesuffix("\n"))
        if page:
            write_output(page, sorting.page(loaded, result.found), "predict", seen[page])
        if copy_to:
            say(f"copied {sorting.copy_photos(result.found, copy_to):,} photos into {copy_to}.")
    _raise_any(result.failures, len(result.found))


def review(
    model: ModelFlags,
    *,
    data: Source,
    unlabelled: Sequence[str] = (),
    output: LocalPath = Path("review.html"),
) -> None:
    """Write a page of a source's likely mislabels, its weak classes, and what to label next.

    Each example is classified by five-fold cross-validation: by the model's own head, or for a
    trained network by lda on its features. Such a network has fitted its own training labels, so
    look for mislabels with a frozen backbone. The page lists up to 5% of the examples, but 48 at
    least and 1,000 at most.

    Args:
      data: The source of labelled examples.
      unlabelled: Inputs as for `predict`. The page shows the 48 hardest to decide, and the 12 least
        familiar of the rejected ones. Repeat the flag for several.
      output: The page, by default review.html.
    """
    with loading_jax():
        from spma_jax.model.labelled import Labelled
        from spma_jax.model.learning.calibration import KEPT_SHARE
        from spma_jax.model.predict import predict as classify
        from spma_jax.model.review import Review
    seen, loaded = require_writable(output, "review"), model.load()
    found = Review.of(loaded, Labelled(data))
    keep = KEPT_SHARE if unlabelled and loaded.calibration else None
    others = classify(loaded, unlabelled, 2, keep)
    write_output(output, found.page(loaded, others.found), "review", seen)
    weak = sum(own["needs_more"] for own in found.classes())
    say(
        f"wrote {output}: accuracy {found.accuracy:.3f} by cross-validation, "
        f"{len(found.suspects):,} labels to check, and more examples needed in {weak:,} class(es)."
    )
    _raise_any(others.failures, len(others.found))


def evaluate(
    model: ModelFlags,
    *,
    data: Source,
    output: LocalPath | None = None,
    report: LocalPath | None = None,
) -> None:
    """Score a model on the examples that it has not learned: a source's test set, or else all.

    It prints the accuracy, the mean recall (balanced_accuracy), the calibration error, each class's
    recall and precision, and the ten commonest confusions. Classes that the model lacks are counted
    apart.

    Args:
      data: The source of labelled examples.
      output: A .json file for the figures.
      report: An .html file that shows the 48 surest mistakes.
    """
    with loading_jax():
        from spma_jax.model.evaluate import Evaluation
        from spma_jax.model.labelled import Labelled
    seen = _writable("evaluate", output, report)
    found = Evaluation.of(model.load(), Labelled(data))
    figures = found.figures
    for name in ("accuracy", "balanced_accuracy", "calibration_error"):
        if figures[name] is not None:
            show(f"{name}: {figures[name]:.3f}, of {figures['images']} examples")
    classes = [
        (name, scores["images"], _share(scores["recall"]), _share(scores["precision"]))
        for name, scores in figures["classes"].items()
    ]
    _table(("Class", "Examples", "Recall", "Precision"), classes)
    _table(("Label", "Taken for", "Examples"), [[*pair.values()] for pair in figures["confusions"]])
    _table(("Unknown to the model", "Examples"), [*figures["unknown_classes"].items()])
    if output:
        text = json.dumps({"format_version": 1} | figures, indent=2)
        write_output(output, text, "evaluate", seen[output])
    if report:
        write_output(report, found.page(), "evaluate", seen[report])


def inspect(model: str, /, *, as_json: Annotated[bool, Parameter("--json")] = False) -> None:
    """Say what a model file holds. It reads only the header, and does not verify the weights.

    Args:
      model: The model file.
      as_json: Print JSON, with null for what an older file did not record. Update 0 is the first
        training.
    """
    from spma_jax.storage import header

    found = header.inspect(model)
    if as_json:
        return show(json.dumps(found, indent=2))
    columns = [found.pop(name) for name in ("class_names", "image_counts", "added_in_update")]
    found["versions"] = ", ".join(f"{name} {value}" for name, value in found["versions"].items())
    for name, value in found.items():
        show(f"{name}: {_recorded(value)}")
    rows = [[*map(_recorded, row)] for row in zip(*columns, strict=True)]
    _table(("class_names", "Examples", "Added in update"), rows)


def embed(model: ModelFlags, *, data: Source, output: LocalPath) -> None:
    """Write the features, labels, paths and splits of a source's examples to an .npz file.

    Args:
      data: The source of labelled examples.
      output: The .npz file.
    """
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


COMMANDS = (predict, evaluate, review, inspect, embed)


def _writable(command: str, *paths: Path | None) -> dict[Path, str]:
    given = [path for path in paths if path]
    if len({path.resolve() for path in given}) < len(given):
        raise UsageError(f"{given[0]} is named for two outputs. Give each a file of its own.")
    return {path: require_writable(path, command) for path in given}


def _raise_any(failures: Sequence[str], classified: int) -> None:
    if failures:
        summary = f"{classified} classified, and {len(failures)} not:"
        raise UsageError("\n  ".join([summary, *failures]))


def _table(heading: tuple[str, ...], rows: Sequence[Sequence[object]]) -> None:
    if rows:
        show(f"\n{markdown_text([heading, *rows])}")


def _share(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"


def _recorded(value: object) -> object:
    return "not recorded" if value is None else value
