"""A user's own linen module as the backbone, from `model.factory`."""

import functools
import inspect
from typing import Any

import chex
import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from spma_jax.networks.layers import Training
from spma_jax.settings.run import ModelSettings
from spma_jax.system.errors import UsageError
from spma_jax.system.users_code import UsersCode

# The usual names of the mode's argument, each with the value that means training.
_MODE_ARGUMENTS = {"train": True, "training": True, "is_training": True, "deterministic": False}
_PROBE_SIZE, _PROBE_TOLERANCE = 16, 0.02  # A backbone in bfloat16 rounds by so much.


class UsersBackbone(nn.Module):
    module: nn.Module
    masks_padding: bool = True

    def __call__(self, inputs: jax.Array, training: Training | None = None) -> jax.Array:
        taken = inspect.signature(self.module.__call__).parameters
        is_training = training is not None
        mode = {name: on == is_training for name, on in _MODE_ARGUMENTS.items() if name in taken}
        if training is None or not self.masks_padding:
            return self.module(inputs, **mode).astype("float32")
        with nn.intercept_methods(functools.partial(_without_padding, training.mask)):
            return self.module(inputs, **mode).astype("float32")


def _without_padding(is_real: jax.Array, call: Any, args: Any, kwargs: Any, context: Any) -> Any:
    """Keeps the rows that pad a batch out of a BatchNorm's statistics."""
    is_norm = isinstance(context.module, nn.BatchNorm) and context.method_name == "__call__"
    if is_norm and args and kwargs.get("mask") is None and len(args[0]) == len(is_real):
        # A device may hold padding alone, and the statistics of no rows are not finite.
        kept = jnp.expand_dims(is_real | ~is_real.any(), range(1, args[0].ndim))
        kwargs = kwargs | {"mask": jnp.broadcast_to(kept, args[0].shape)}
    return call(*args, **kwargs)


def factory_digest(factory: str) -> str:
    return UsersCode.parse(factory, "model.factory").digest()


def users_backbone(model: ModelSettings, input_shape: tuple[int, ...]) -> tuple[UsersBackbone, Any]:
    """Runs the user's file. Returns its checked module, and its variables or else None."""
    code = UsersCode.parse(factory := model.factory, "model.factory")
    try:
        module, own = made if isinstance(made := code.run()(), tuple) else (made, None)
        if not isinstance(module, nn.Module):
            raise TypeError(f"it must return a flax.linen.Module, not {type(module).__name__}")
        backbone = UsersBackbone(module, model.batch_norm == "masked")
        inputs = np.zeros((2, *input_shape), np.float32)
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


def probe(model: ModelSettings, input_shape: tuple[int, ...]) -> list[float]:
    """Returns a few outputs for made-up weights and inputs, which tell what the code computes.

    The digest of its file cannot, since that may import others.
    """
    backbone, rng = users_backbone(model, input_shape)[0], np.random.RandomState(0)
    inputs = rng.standard_normal((2, *input_shape)).astype(np.float32)

    def made_up(like: jax.ShapeDtypeStruct) -> np.ndarray:
        if like.ndim < 2:  # It may be a variance.
            return rng.uniform(0.25, 0.75, like.shape).astype(like.dtype)
        spread = (like.shape[-1] / like.size) ** 0.5
        return rng.normal(0, spread, like.shape).astype(like.dtype)

    variables = jax.tree.map(made_up, jax.eval_shape(backbone.init, jax.random.key(0), inputs))
    with jax.default_matmul_precision("highest"):
        features = np.asarray(jax.jit(backbone.apply)(variables, inputs), np.float64).ravel()
    return np.nan_to_num(rng.standard_normal((_PROBE_SIZE, len(features))) @ features).tolist()


def require_same_probe(factory: str, stored: list[float], now: list[float]) -> None:
    if np.linalg.norm(np.subtract(now, stored)) > _PROBE_TOLERANCE * np.linalg.norm(stored):
        raise UsageError(
            f"{factory} computes other features than it did in training. Restore its code, and "
            "any that it imports, or train anew."
        )
