"""Locates the user's cache folder, for files that can be rebuilt."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(caches, "spma_jax", name)
