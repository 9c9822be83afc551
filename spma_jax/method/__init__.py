"""`Method`, which every method subclasses, and what its hooks take and return."""

from spma_jax.method.base import Drawn, Method, MethodSettings, shared
from spma_jax.method.contexts import Batch, CurrentTask, Gradients, Memory, Query, ReplayStep, Setup
from spma_jax.method.phases import Draw, Layers, Phase, Terms, Weighted
from spma_jax.networks.architectures import Head, HeadKind, Network, Params
from spma_jax.settings.fields import Role, is_on, setting
from spma_jax.training.optimizers import AdamW, Sgd, milestone_epochs
from spma_jax.training.programs import jitted

__all__ = ["Method", "MethodSettings", "is_on", "jitted", "milestone_epochs", "setting", "shared"]
__all__ += ["Batch", "CurrentTask", "Gradients", "Network", "Query", "ReplayStep", "Setup"]
__all__ += [
    "AdamW",
    "Draw",
    "Drawn",
    "Head",
    "HeadKind",
    "Layers",
    "Memory",
    "Params",
    "Phase",
    "Role",
    "Sgd",
    "Terms",
    "Weighted",
]
