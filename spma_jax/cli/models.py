"""The commands that write a model file."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from spma_jax.cli.model_flags import ModelFlags, Source
from spma_jax.cli.shared import Integer, LocalPath, Overrides, loading_jax, say, show
from spma_jax.experiment.report.formats import markdown_text
from spma_jax.system.files import require_new

if TYPE_CHECKING:
    from spma_jax.storage.model_file import ModelFile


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

    OUTPUT.private is written beside it, with any exemplars and a digest of each learned example.
    Keep that for updates, and ship the model alone.

    Args:
      workdir: The folder that `train` wrote.
      output: The new model file, which must not exist yet.
      method: Which method, if the workdir has several. After a shift, `teacher` is the network from
        before it.
      seed: Which seed, if the workdir has several.
      task: Take the model after that task or shift, from 1. The run needs --config.keep_tasks=True.
      no_anchors: Store no exemplars. A method that replays them can then not be updated.
    """
    with loading_jax():
        from spma_jax.experiment.export import model_file
    model = model_file(workdir, method, seed, task)
    if no_anchors:
        model = model.without_examples()
    model.write(output, repeats=True)
    _describe(model, output)


def update(
    model: ModelFlags,
    *,
    data: Source,
    output: LocalPath,
    overrides: Overrides,
    check: Sequence[str] = (),
) -> None:
    """Teach a model more examples, new classes or a new domain, into a new file.

    It learns all of the source's training set, and prints the accuracy before and after. Examples
    that the model has learned get a line of their own, marked "(learned)". Checkpoints go to
    OUTPUT.work, so repeating a stopped command resumes it.

    It trains with the model's own settings, but without data.validation or a cap on the examples.
    Change a training field with --config.FIELD=VALUE, as in --config.epochs=20. The network, the
    preprocessing and the form of the covariances cannot change. --config.data.test_share=0.2 holds
    a fifth out, in this update alone. --config.epochs=0 adds classes without training, for methods
    that do not classify by a trained head.

    Args:
      data: The source to learn, or one class's own folder.
      output: The new model file, which must not exist yet.
      check: A source of earlier data, which is scored too and never learned. Repeat the flag for
        several.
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
    show(markdown_text([("Data", "Examples", "Accuracy before", "Accuracy after"), *rows]))


def correct(model: ModelFlags, *, data: Source, output: LocalPath) -> None:
    """Make a closed-form head get these examples right, into a new file.

    An example that it has learned under another label is moved. Each one that comes out wrong has
    its weight tripled, up to 81. Any that is still wrong is learned at its plain weight, and named.

    Args:
      data: The source of the examples, with their right labels.
      output: The new model file, which must not exist yet.
    """
    with loading_jax():
        from spma_jax.model.forgetting import correct as put_right
        from spma_jax.model.labelled import Labelled
    require_new(output)
    _write(put_right(model.load(), Labelled(data))[0].file, output)


def forget(model: ModelFlags, *, data: Source, output: LocalPath) -> None:
    """Take examples out of a closed-form head, as if it had never learned them, into a new file.

    It needs MODEL.private, and refuses an example that the model has not learned under that label.
    Every copy of an example goes, or under data.group_equal=False as many as are given. A class
    goes with its last example.

    Args:
      data: The source of the examples, with the labels that they were learned under.
      output: The new model file, which must not exist yet.
    """
    with loading_jax():
        from spma_jax.model.forgetting import forget as take_out
        from spma_jax.model.labelled import Labelled
    require_new(output)
    _write(take_out(model.load(), Labelled(data)).file, output)


def merge(model: ModelFlags, others: list[str], *, output: LocalPath) -> None:
    """Add closed-form heads together, as if one had learned all their examples, into a new file.

    Classes are matched by name, and new ones come last. It refuses another method, backbone,
    preprocessing or random layer, and an example that two models have learned. It finds those by
    their private files. Without one it warns, and that model's examples cannot be forgotten later.

    Args:
      others: One or more further model files.
      output: The new model file, which must not exist yet.
    """
    with loading_jax():
        from spma_jax.model.merging import merge as added
    require_new(output)
    further = (replace(model, model=other).load() for other in others)
    _write(functools.reduce(added, further, model.load()).file, output)


def edit(
    model: ModelFlags,
    *,
    output: LocalPath,
    remove: Sequence[str] = (),
    rename: Annotated[Sequence[tuple[str, str]], Parameter(metavar="OLD NEW")] = (),
    merge: Annotated[Sequence[tuple[str, str]], Parameter(metavar="CLASS INTO")] = (),
    calibrate: str | None = None,
) -> None:
    """Remove, rename or merge classes, or calibrate a model, into a new file.

    A removed class's mean, exemplars, digests and calibration scores go. Trained weights, a shared
    covariance and the scale of feature rows cannot give a class up, and the command names those
    that the model has.

    Args:
      output: The new model file, which must not exist yet.
      remove: The name of a class to remove. Repeat the flag for several.
      rename: A class's name, and its new one. Repeat the flag for several.
      merge: For a closed-form head, make the first class a part of the second.
      calibrate: A source of examples that the model has not learned. If they are under 20, or cover
        under half of the classes and under 100, they join the earlier calibration. Evaluate the
        result on other examples.
    """
    with loading_jax():
        from spma_jax.model.edit import edit as change
        from spma_jax.model.labelled import Labelled
    data = Labelled(calibrate) if calibrate else None
    _write(change(model.load(), remove, rename, data, merge), output)


def convert(model: ModelFlags, *, to: Literal["onnx", "stablehlo"], output: LocalPath) -> None:
    """Write a model as one ONNX or StableHLO file, with its scores, probabilities and rejection.

    It needs the `convert` extra.

    Args:
      to: The format.
      output: The file to write. ONNX weights of over 2 GiB go in OUTPUT.data, beside it.
    """
    with loading_jax():
        from spma_jax.model.convert import convert as write
    loaded = model.load()
    paths = " and ".join(map(str, write(loaded, to, output)))
    form = loaded.form
    shape = "tokens" if form.tokenizer else ", ".join(map(str, form.batch_shape))
    say(f"wrote {paths}, for {form.batch_type} {form.input_name} of shape (batch, {shape}).")


COMMANDS = (export, update, correct, forget, merge, edit, convert)


def _write(model: "ModelFile", path: Path) -> None:
    model.write(path)
    _describe(model, path)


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
