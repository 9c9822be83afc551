"""Continual learning in JAX: jittable losses, and the papers' experiments from one command."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spma_jax import charts, gaussians, losses, metrics, transport
    from spma_jax.experiment.config.loading import get_config
    from spma_jax.experiment.runner import run
    from spma_jax.method import Method
    from spma_jax.model.model import export, load_model
    from spma_jax.settings.run import MethodSettings

__version__ = "0.1.0"

# All is loaded on first use: the maths needs no training stack, and the command starts before JAX.
_LAZY = {
    "Method": "spma_jax.method",
    "MethodSettings": "spma_jax.settings.run",
    "export": "spma_jax.model.model",
    "get_config": "spma_jax.experiment.config.loading",
    "load_model": "spma_jax.model.model",
    "run": "spma_jax.experiment.runner",
}
__all__ = ["Method", "MethodSettings", "export", "get_config", "load_model", "run"]
__all__ += ["charts", "gaussians", "losses", "metrics", "transport"]


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name]), name)
    if name in __all__:
        return importlib.import_module(f"spma_jax.{name}")
    raise AttributeError(f"module 'spma_jax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]
