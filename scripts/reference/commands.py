"""The page of commands and flags."""

import inspect
from collections.abc import Iterator

from cyclopts import Argument
from docstring_parser import google

from scripts.reference.markdown import codes, table
from spma_jax.cli import COMMANDS, make_app

_INTRODUCTION = """\
# Commands

`spma-jax COMMAND --help` shows the same text. Results go to standard output, and progress to
standard error. A *source* is any of [these forms of data](data.md).

| Exit code | Meaning |
|---|---|
| 0 | Finished |
| 1 | A run diverged, or predicts one class. Its last good checkpoint is kept |
| 2 | A mistake in the command, config, data or workdir, a failed write, or too little memory |
| 75 | Stopped by Ctrl-C or SIGTERM. Repeat the command to resume |"""


def blocks() -> Iterator[str]:
    yield _INTRODUCTION
    app = make_app()
    for command in COMMANDS:
        found = app[command.__name__].assemble_argument_collection(parse_docstring=True)
        arguments = [argument for argument in found if argument.show]
        needed = [_spelling(each) for each in arguments if each.required or each.index is not None]
        docstring = google.parse(inspect.getdoc(command))
        yield f"## {command.__name__}"
        yield f"```sh\n{' '.join(['spma-jax', command.__name__, *needed])}\n```"
        yield docstring.short_description or ""
        yield docstring.long_description or ""
        rows = ((f"`{_spelling(each)}`", _meaning(each)) for each in arguments)
        yield table(("Argument", "Meaning"), rows)


def _spelling(argument: Argument) -> str:
    name = argument.name.lstrip("-").rpartition(".")[2].upper().replace("-", "_")
    if argument.index is not None:
        return name if argument.required else f"[{name}]"
    if argument.is_flag():
        return argument.name
    return f"{argument.name} {argument.parameter.metavar or name}"


def _meaning(argument: Argument) -> str:
    if not argument.parameter.help:
        raise ValueError(f"{argument.name} needs a line in its command's docstring")
    choices = argument.get_choices()
    return argument.parameter.help + (f" One of {codes(choices)}." if choices else "")
