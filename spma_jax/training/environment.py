"""Describes the software and hardware of a launch, for the workdir's record."""

import os
import platform
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

import spma_jax

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "scikit-learn")


def describe_environment() -> dict[str, Any]:
    versions = {name: metadata.version(name) for name in _PACKAGES}
    return {
        "versions": {
            "spma_jax": spma_jax.__version__,
            "python": platform.python_version(),
            **versions,
        },
        "commit": _commit(),
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
        "hardware": {
            "devices": [device.device_kind for device in jax.devices()],
            "hosts": jax.process_count(),
            "cpu_cores": os.cpu_count(),
            "platform": platform.platform(),
        },
    }


def _commit() -> str | None:
    """The commit of the checkout that the package runs from, if it does."""
    git_folder = Path(spma_jax.__file__).parents[1] / ".git"
    command = ["git", f"--git-dir={git_folder}", "describe", "--always", "--dirty", "--abbrev=40"]
    try:
        described = subprocess.run(command, cwd=git_folder.parent, capture_output=True, text=True)
    except OSError:
        return None
    return described.stdout.strip() or None
