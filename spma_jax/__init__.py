"""Continual learning in JAX: methods to fit on arrays, their losses, and their experiments."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spma_jax import charts, gaussians, heads, losses, methods, metrics, transport
    from spma_jax.experiment.config.loading import get_config
    from spma_jax.experiment.export import export
    from spma_jax.experiment.runner import run
    from spma_jax.method import Method, MethodSettings
    from spma_jax.model.estimator import ContinualClassifier
    from spma_jax.model.fitting import fit
    from spma_jax.model.model import Model, load_model

__version__ = "0.1.0"

# All is loaded on first use: the maths needs no training stack, and the command starts before JAX.
_LAZY = {
    "ContinualClassifier": "spma_jax.model.estimator",
    "Method": "spma_jax.method",
    "MethodSettings": "spma_jax.method",
    "Model": "spma_jax.model.model",
    "export": "spma_jax.experiment.export",
    "fit": "spma_jax.model.fitting",
    "get_config": "spma_jax.experiment.config.loading",
    "load_model": "spma_jax.model.model",
    "run": "spma_jax.experiment.runner",
}
__all__ = ["Method", "MethodSettings", "Model", "export", "fit", "get_config", "load_model", "run"]
__all__ += ["ContinualClassifier"]
__all__ += ["charts", "gaussians", "heads", "losses", "methods", "metrics", "transport"]


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name]), name)
    if name in (*__all__, "method"):
        return importlib.import_module(f"spma_jax.{name}")
    raise AttributeError(f"module 'spma_jax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]
