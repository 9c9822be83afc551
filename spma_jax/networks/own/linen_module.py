"""Calls a user's Linen module as the built-in backbones are called."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from spma_jax.networks.architectures import Params
from spma_jax.networks.layers import Training
from spma_jax.settings.run import ModelSettings

# The usual names of the mode's argument, each with the value that means training.
_MODE_ARGUMENTS = dict.fromkeys(("train", "training", "is_train", "is_training"), True)
_MODE_ARGUMENTS |= {"deterministic": False, "use_running_average": False}


class LinenBackbone(nn.Module):
    module: nn.Module
    settings: ModelSettings

    def __call__(self, inputs: jax.Array, training: Training | None = None) -> jax.Array:
        inputs, mode = call_arguments(self.module, self.settings, inputs, training)
        if training is None or self.settings.batch_norm == "plain":
            return self.module(inputs, **mode).astype("float32")
        with nn.intercept_methods(functools.partial(_over_the_real_batch, training)):
            return self.module(inputs, **mode).astype("float32")

    @nn.nowrap
    def parts(self) -> list[object]:
        return [self.module]


def call_arguments(
    module: Any, model: ModelSettings, inputs: jax.Array, training: Training | None, **more: object
) -> tuple[jax.Array, dict[str, object]]:
    """Returns the inputs in the module's shape, and those of the mode and `more` that it takes."""
    offered = {name: on == (training is not None) for name, on in _MODE_ARGUMENTS.items()} | more
    taken = inspect.signature(module.__call__).parameters
    inputs = inputs.reshape(inputs.shape[0], *model.row_shape) if model.row_shape else inputs
    return inputs, {name: value for name, value in offered.items() if name in taken}


def real_rows(training: Training, values: jax.Array) -> jax.Array | None:
    """Returns the mask that keeps a batch's padding out of a BatchNorm's statistics."""
    if len(values) != len(training.mask):
        return None
    # A device may hold padding alone, and the statistics of no rows are not finite.
    kept = training.mask | ~training.mask.any()
    return jnp.broadcast_to(jnp.expand_dims(kept, range(1, values.ndim)), values.shape)


def _over_the_real_batch(
    training: Training, call: Callable[..., object], args: Any, kwargs: Params, context: Any
) -> object:
    """Lets each BatchNorm see the rows of all devices, and no padding."""
    if isinstance(norm := context.module, nn.BatchNorm) and context.method_name == "__call__":
        vars(norm)["axis_name"] = norm.axis_name or training.axis_name
        if args and kwargs.get("mask") is None:
            kwargs = kwargs | {"mask": real_rows(training, args[0])}
    return call(*args, **kwargs)
