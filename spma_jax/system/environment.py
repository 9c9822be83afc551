"""Describes the software and hardware of a launch, for the workdir's record."""

import collections
import functools
import os
import platform
import subprocess
from importlib import metadata
from pathlib import Path

import jax

from spma_jax import __version__
from spma_jax.system.cpu_tuning import usable_cores

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "scikit-learn")


_version = functools.cache(metadata.version)  # It parses a package's whole description.


def versions() -> dict[str, str]:
    own = {"spma_jax": __version__, "python": platform.python_version()}
    return own | {name: _version(name) for name in _PACKAGES}


def describe_environment() -> dict[str, object]:
    return {
        "versions": versions(),
        "commit": _commit(),
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
        "hardware": {
            "devices": [device.device_kind for device in jax.devices()],
            "hosts": jax.process_count(),
            "cpu_cores": usable_cores(),
            "platform": platform.platform(),
        },
    }


def describe_devices() -> str:
    """Returns a summary such as "8 x NVIDIA H100 80GB HBM3 on 2 hosts"."""
    kinds = collections.Counter(device.device_kind for device in jax.devices())
    where = f" on {jax.process_count()} hosts" if jax.process_count() > 1 else ""
    return ", ".join(f"{count} x {kind}" for kind, count in kinds.items()) + where


def is_ampere_or_later(device: jax.Device) -> bool:
    """Returns True for one of NVIDIA's GPUs that computes in bfloat16."""
    capability = str(getattr(device, "compute_capability", "0")).split(".")[0]
    return capability.isdigit() and int(capability) >= 8


def unused_gpu_warning() -> str | None:
    """Returns a warning if JAX ignores a GPU, as with a missing or mismatched CUDA plugin."""
    if jax.default_backend() != "cpu":
        return None
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listed = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    name, _, driver = listed.stdout.partition("\n")[0].rpartition(", ")
    if not name:
        return None
    return (
        f"this host has a GPU ({name}, driver {driver}), but JAX runs on the CPU. Unless "
        "JAX_PLATFORMS or CUDA_VISIBLE_DEVICES hides it, install the `cuda` extra, or `cuda12` "
        "for a driver before 580 or a V100. A workdir that is begun on a CPU stays in float32."
    )


def _commit() -> str | None:
    """Returns the commit of the checkout that the package runs from, or None outside one."""
    git_folder = Path(__file__).parents[2] / ".git"
    command = ["git", f"--git-dir={git_folder}", "describe", "--always", "--dirty", "--abbrev=40"]
    try:
        described = subprocess.run(command, cwd=git_folder.parent, capture_output=True, text=True)
    except OSError:
        return None
    return described.stdout.strip() or None
