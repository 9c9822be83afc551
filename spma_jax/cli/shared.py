"""What the commands share. Each imports JAX only once it runs, so that --help is quick."""

import argparse
import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from spma_jax.system.errors import UsageError
from spma_jax.system.files import writing
from spma_jax.system.interrupts import Interrupts
from spma_jax.system.messages import as_text

EXIT_DIVERGED = 1
EXIT_USAGE = 2
EXIT_INTERRUPTED = 75  # EX_TEMPFAIL: a scheduler may run the command again


def add_command(
    commands: Any, execute: Callable[[argparse.Namespace], None], epilog: str | None = None
) -> argparse.ArgumentParser:
    """Adds a subcommand that runs `execute`, and takes that function's name and docstring."""
    name, summary = execute.__name__, execute.__doc__
    texts = {"help": summary, "description": summary, "epilog": epilog}
    parser = commands.add_parser(name, allow_abbrev=False, **texts)
    parser.set_defaults(execute=execute)
    return parser


def show(text: str) -> None:
    """Prints a result, and fails if not all of it arrives, as on a full disk."""
    try:
        with writing("the standard output"):
            # Unbuffered, Python ignores a short write, and only the line end's then fails.
            print(as_text(text), flush=True)
    except OSError:
        # Python would try the rest again as it exits, and change the exit code.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def say(message: str) -> None:
    """Prints a message to standard error."""
    print(as_text(message), file=sys.stderr)


@contextlib.contextmanager
def loading_jax() -> Iterator[None]:
    """Defers interrupts while JAX is imported, since the import can swallow them."""
    interrupts = Interrupts()
    with interrupts.installed(), interrupts.deferred():
        yield


def overrides(flags: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Reads `--config.FIELD=VALUE` and `--config.FIELD VALUE`."""
    words = iter(flags)
    for word in words:
        if not word.startswith("--config."):
            raise UsageError(f"unknown argument {word!r}. Set a field with --config.FIELD=VALUE.")
        path, equals, text = word.removeprefix("--config.").partition("=")
        value = text if equals else next(words, None)
        if value is None or (not equals and value.startswith("--")):
            raise UsageError(f"{word} needs a value")
        yield path, value


def as_path(text: str) -> Path:
    if "://" in text:
        raise argparse.ArgumentTypeError(f"{text} must be a local path")
    return Path(os.path.expanduser(text))
