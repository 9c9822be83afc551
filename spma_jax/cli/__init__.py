"""The `spma-jax` command. Each subcommand's signature and docstring are its flags and its help."""

import io
import logging
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from inspect import BoundArguments

from cyclopts import App, CycloptsError, Parameter
from PIL import Image

import spma_jax
from spma_jax.cli import experiments, models
from spma_jax.cli.shared import EXIT_DIVERGED, EXIT_INTERRUPTED, EXIT_USAGE, say
from spma_jax.system import messages
from spma_jax.system.caches import cache_folder
from spma_jax.system.cpu_tuning import keep_freed_memory
from spma_jax.system.errors import DivergedError, UsageError
from spma_jax.system.files import bucket_errors

_COMMANDS: Sequence[Callable[..., None]] = (*experiments.COMMANDS, *models.COMMANDS)
_CACHE_BYTES = 2**31


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line, by default this process's, and returns its exit code."""
    words = list(sys.argv[1:] if argv is None else argv)
    trains = words[:1] in (["train"], ["update"])
    try:
        command, flags = _parse(words, trains)
        if command in _COMMANDS:  # and not --help or --version
            _set_up_process(command.__name__, flags.arguments)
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


def _parse(words: list[str], trains: bool) -> tuple[Callable[..., None], BoundArguments]:
    """Returns the function that the words call, and its arguments."""
    if not words:
        raise UsageError("a command is required. `spma-jax --help` lists them.")
    # No --no-FLAG, no values read as JSON, and the last of a repeated flag wins.
    plain = Parameter(negative=(), json_list=False, allow_repeating=True, show_default=False)
    app = App(
        "spma-jax",
        help=spma_jax.__doc__,
        version=spma_jax.__version__,
        default_parameter=plain,
        help_format="plaintext",
        help_formatter="plain",
    )
    for place, command in enumerate(_COMMANDS):
        app.command(command, sort_key=place)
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


def _set_up_process(command: str, flags: Mapping[str, object]) -> None:
    """Makes the process-wide settings, most of which must come before JAX is imported."""
    keep_freed_memory()
    _quieten_libraries()
    # Only process 0 writes the cache. Hosts that miss it would wait for its share of autotuning.
    several_hosts = flags.get("coordinator") or flags.get("cluster")
    if not several_hosts and "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        # In the user's own cache, since a shared workdir's code must never be loaded.
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(cache_folder("compiled"))
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_CACHE_BYTES))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    # Otherwise a bucket is reached through TensorFlow, if that is installed.
    os.environ.setdefault("EPATH_USE_TF", "0")
    Image.MAX_IMAGE_PIXELS = None  # `data.photos` has a limit of its own, a higher one.
    if isinstance(sys.stdout, io.TextIOWrapper):  # A locale may lack a letter of a class's name.
        sys.stdout.reconfigure(errors="backslashreplace")
    # These need no accelerator, which a training run may be holding.
    if command in ("check", "report", "export") and "jax" not in sys.modules:
        os.environ["JAX_PLATFORMS"] = "cpu"


def _quieten_libraries() -> None:
    """Silences Orbax's routine messages, and its traceback for each array that fails."""
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

    def report(ignored: "sys.UnraisableHookArgs") -> None:
        if str(ignored.exc_value) != "Event loop is closed":
            sys.__unraisablehook__(ignored)

    sys.unraisablehook = report
