"""Sets up the process that a command runs in."""

import io
import logging
import os
import sys
from collections.abc import Mapping

from PIL import Image

from spma_jax.system.caches import cache_folder
from spma_jax.system.cpu_tuning import keep_freed_memory

_CACHE_BYTES = 2**31


def set_up_process(command: str, flags: Mapping[str, object]) -> None:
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
    if command in ("check", "fields", "report", "export") and "jax" not in sys.modules:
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
