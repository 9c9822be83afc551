"""The `spma-jax` command."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any

from PIL import Image

import spma_jax
from spma_jax.cli import cache, check, model_tools, models, report, train
from spma_jax.cli.shared import EXIT_DIVERGED, EXIT_INTERRUPTED, EXIT_USAGE, say
from spma_jax.system import messages
from spma_jax.system.caches import cache_folder
from spma_jax.system.cpu_tuning import keep_freed_memory
from spma_jax.system.errors import DivergedError, UsageError
from spma_jax.system.files import bucket_errors

_CACHE_BYTES = 2**31


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, other_flags = parser.parse_known_args(argv)
    arguments.overrides = other_flags
    can_resume = arguments.command in ("train", "update")
    if arguments.overrides and not can_resume:
        parser.error(f"unrecognized arguments: {' '.join(arguments.overrides)}")
    keep_freed_memory()
    # Only process 0 writes that cache. Hosts that miss it would wait for its share of autotuning.
    if not (arguments.command == "train" and (arguments.coordinator or arguments.cluster)):
        _keep_compiled_code()
    _quieten_libraries()
    # Otherwise a bucket is reached through TensorFlow, if that is installed.
    os.environ.setdefault("EPATH_USE_TF", "0")
    Image.MAX_IMAGE_PIXELS = None  # `data.photos` has a limit of its own, a higher one.
    if isinstance(sys.stdout, io.TextIOWrapper):  # A locale may lack a letter of a class's name.
        sys.stdout.reconfigure(errors="backslashreplace")
    # These need no accelerator, which a training run may be holding.
    if arguments.command in ("check", "report", "export") and "jax" not in sys.modules:
        os.environ["JAX_PLATFORMS"] = "cpu"
    try:
        with messages.shown(), bucket_errors():
            arguments.execute(arguments)
    except (UsageError, DivergedError, OSError, MemoryError) as error:
        say(f"spma-jax: error: {error}")
        return EXIT_DIVERGED if isinstance(error, DivergedError) else EXIT_USAGE
    except KeyboardInterrupt:
        advice = " Repeat the command to resume." * can_resume
        print(f"spma-jax: interrupted.{advice}", file=sys.stderr)
        return EXIT_INTERRUPTED
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("spma-jax", description=spma_jax.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=spma_jax.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for module in (check, train, report, models, model_tools, cache):
        module.add_commands(commands)
    return parser


def _quieten_libraries() -> None:
    """Orbax logs routine things, and a traceback for each array of a save or a read that fails."""
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

    def report(ignored: Any) -> None:
        if str(ignored.exc_value) != "Event loop is closed":
            sys.__unraisablehook__(ignored)

    sys.unraisablehook = report


def _keep_compiled_code() -> None:
    """Caches compiled code in the user's cache. A shared workdir's code must never be loaded."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(cache_folder("compiled"))
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_CACHE_BYTES))
