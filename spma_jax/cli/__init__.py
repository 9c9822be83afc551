"""The `spma-jax` command. Each subcommand's signature and docstring are its flags and its help."""

import sys
from collections.abc import Callable, Sequence
from inspect import BoundArguments

from cyclopts import App, CycloptsError, Parameter

import spma_jax
from spma_jax.cli import answers, experiments, models
from spma_jax.cli.process import set_up_process
from spma_jax.cli.shared import EXIT_DIVERGED, EXIT_INTERRUPTED, EXIT_USAGE, say
from spma_jax.system import messages
from spma_jax.system.errors import DivergedError, UsageError
from spma_jax.system.files import bucket_errors

COMMANDS: Sequence[Callable[..., None]] = (
    *experiments.COMMANDS,
    *models.COMMANDS,
    *answers.COMMANDS,
)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line, by default this process's, and returns its exit code."""
    words = list(sys.argv[1:] if argv is None else argv)
    trains = words[:1] in (["train"], ["update"])
    try:
        command, flags = _parse(words, trains)
        if command in COMMANDS:  # and not --help or --version
            set_up_process(command.__name__, flags.arguments)
        with messages.shown(), bucket_errors():
            command(*flags.args, **flags.kwargs)
    except (UsageError, DivergedError, OSError, MemoryError) as error:
        say(f"spma-jax: error: {error}")
        return EXIT_DIVERGED if isinstance(error, DivergedError) else EXIT_USAGE
    except KeyboardInterrupt:
        advice = " Repeat the command to resume." if trains else ""
        say(f"spma-jax: interrupted.{advice}")
        return EXIT_INTERRUPTED
    return 0


def make_app() -> App:
    """Returns the parser of all commands."""
    # No --no-FLAG, no values read as JSON, and the last of a repeated flag wins.
    plain = Parameter(negative=(), json_list=False, allow_repeating=True, show_default=False)
    app = App(
        "spma-jax",
        help=spma_jax.__doc__,
        version=spma_jax.__version__,
        default_parameter=plain,
    )
    for place, command in enumerate(COMMANDS):
        app.command(command, sort_key=place)
    return app


def _parse(words: list[str], trains: bool) -> tuple[Callable[..., None], BoundArguments]:
    """Returns the function that the words call, and its arguments."""
    if not words:
        raise UsageError("a command is required. `spma-jax --help` lists them.")
    app = make_app()
    if {"--help", "-h"} & set(words):
        _set_help_style(app)
    words, overrides = _split_overrides(words) if trains else (words, [])
    try:
        command, flags, unknown, unparsed = app.parse_known_args(words)
    except CycloptsError as error:
        error.verbose = False
        raise UsageError(str(error)) from None
    if unknown:
        advice = " Set a field with --config.FIELD=VALUE." if trains else ""
        raise UsageError(f"unknown argument {unknown[0]!r}.{advice}")
    if "overrides" in unparsed:
        flags.arguments["overrides"] = overrides
    return command, flags


def _set_help_style(app: App) -> None:
    """Lays the help out in columns of plain ASCII. No other use pays for importing Rich."""
    from cyclopts.help import DefaultFormatter, PanelSpec
    from rich import box, console

    app.console = console.Console(color_system=None)
    app.help_formatter = DefaultFormatter(panel_spec=PanelSpec(box=box.ASCII))


def _split_overrides(words: list[str]) -> tuple[list[str], list[tuple[str, str]]]:
    """Returns the other words, and the field and value of each `--config.FIELD[=| ]VALUE`."""
    others, overrides, remaining = [], [], iter(words)
    for word in remaining:
        if not word.startswith("--config."):
            others.append(word)
            continue
        field, equals, text = word.removeprefix("--config.").partition("=")
        value = text if equals else next(remaining, None)
        if value is None or (not equals and value.startswith("--")):
            raise UsageError(f"{word} needs a value")
        overrides.append((field, value))
    return others, overrides
