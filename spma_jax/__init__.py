"""Continual learning in JAX: jittable losses, and the papers' experiments from one command."""

import importlib
from typing import TYPE_CHECKING, Any

from spma_jax import charts, losses, metrics

if TYPE_CHECKING:
    from spma_jax.config.loading import get_config
    from spma_jax.experiment import run

__version__ = "0.1.0"
__all__ = ["charts", "get_config", "losses", "metrics", "run"]

# Loaded on first use, so that importing the maths does not import the training stack.
_LAZY = {"get_config": "spma_jax.config.loading", "run": "spma_jax.experiment"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'spma_jax' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
