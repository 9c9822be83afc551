"""A user's own linen module as the backbone, from `model.factory`."""

import inspect
from typing import Any

import chex
import flax
import flax.linen as nn
import jax
import numpy as np

from spma_jax.config.users_code import UsersCode
from spma_jax.errors import UsageError
from spma_jax.models.layers import Training

# The usual names of the mode's argument, each with the value that means training.
_MODE_ARGUMENTS = {"train": True, "training": True, "is_training": True, "deterministic": False}


class UsersBackbone(nn.Module):
    module: nn.Module

    def __call__(self, inputs: jax.Array, training: Training | None = None) -> jax.Array:
        taken = inspect.signature(self.module.__call__).parameters
        is_training = training is not None
        mode = {name: on == is_training for name, on in _MODE_ARGUMENTS.items() if name in taken}
        return self.module(inputs, **mode).astype("float32")


def factory_digest(factory: str) -> str:
    return UsersCode.parse(factory, "model.factory").digest()


def users_backbone(factory: str, input_shape: tuple[int, ...]) -> tuple[UsersBackbone, Any]:
    """Runs the user's file. Returns its checked module, and its variables or else None."""
    code = UsersCode.parse(factory, "model.factory")
    try:
        module, own = made if isinstance(made := code.run()(), tuple) else (made, None)
        if not isinstance(module, nn.Module):
            raise TypeError(f"it must return a flax.linen.Module, not {type(module).__name__}")
        backbone, inputs = UsersBackbone(module), np.zeros((2, *input_shape), np.float32)
        features, variables = jax.eval_shape(backbone.init_with_output, jax.random.key(0), inputs)
        hash(backbone)
        if own is not None:
            own = {name: {"module": part} for name, part in flax.core.unfreeze(own).items()}
            message = "its variables must be those that the module's `init` makes"
            chex.assert_trees_all_equal_structs(own, variables, custom_message=message)
            chex.assert_trees_all_equal_shapes(own, variables, custom_message=message)
            own = jax.tree.map(lambda array, like: np.asarray(array, like.dtype), own, variables)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise UsageError(f"cannot use model.factory {factory!r}: {cause}") from error
    if features.ndim != 2 or len(features) != 2:
        raise UsageError(f"{factory} must give (images, features), but gave {features.shape}")
    if others := variables.keys() - {"params", "batch_stats"}:
        raise UsageError(f"{factory} has the variables {min(others)!r}, which cannot be trained")
    return backbone, own
