"""What the commands share. Each imports JAX only once it runs, so that --help is quick."""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, Token

from spma_jax.system.cpu_tuning import dispatch_on_calling_thread
from spma_jax.system.files import writing
from spma_jax.system.interrupts import Interrupts
from spma_jax.system.messages import as_text

EXIT_DIVERGED = 1
EXIT_USAGE = 2
EXIT_INTERRUPTED = 75  # EX_TEMPFAIL: a scheduler may run the command again


def _local_path(_: type, tokens: Sequence[Token]) -> Path:
    text = tokens[-1].value
    if "://" in text:
        raise ValueError(f"{text} must be a local path")
    return Path(os.path.expanduser(text))


LocalPath = Annotated[Path, Parameter(converter=_local_path)]
# Cyclopts would round 1.5 to 2.
Integer = Annotated[int, Parameter(converter=lambda _, tokens: int(tokens[-1].value))]
# The field and value of each `--config.FIELD=VALUE`, which `main` reads.
Overrides = Annotated[Sequence[tuple[str, str]], Parameter(parse=False)]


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
    """Wraps a command's imports of JAX, which could swallow an interrupt, and then sets it up."""
    interrupts, is_first = Interrupts(), "jax" not in sys.modules
    with interrupts.installed(), interrupts.deferred():
        # Modules last until the exit, so searching them for garbage would only slow the command.
        gc.disable()
        try:
            yield
        finally:
            if is_first:
                gc.freeze()
            gc.enable()
        if is_first:
            dispatch_on_calling_thread()
