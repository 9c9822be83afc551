"""A user's own Flax module as the backbone: given as an object, or made by `model.factory`."""

from collections.abc import Callable
from typing import NamedTuple

import chex
import flax
import flax.linen as nn
import jax
import numpy as np

from spma_jax.networks.architectures import Params
from spma_jax.networks.own.linen_module import LinenBackbone
from spma_jax.settings.run import ModelSettings
from spma_jax.system.errors import UsageError
from spma_jax.system.users_code import UsersCode, digest_of_object

# An NNX or Linen module, a Linen one with its variables, or a FILE.py:FUNCTION that returns such.
GivenBackbone = Callable[..., jax.Array] | tuple[nn.Module, Params] | str

_PROBE_SIZE, _PROBE_TOLERANCE = 16, 0.02  # A backbone in bfloat16 rounds by so much.


class OwnBackbone(NamedTuple):
    """A user's backbone, checked and ready to train."""

    given: GivenBackbone
    module: nn.Module  # which is called as the built-in backbones are
    variables: Params | None  # to start from, if it came with any
    input_shape: tuple[int, ...]

    @classmethod
    def of(
        cls, given: GivenBackbone, model: ModelSettings, shape: tuple[int, ...]
    ) -> "OwnBackbone":
        """Runs any file, and checks the module on inputs of that shape."""
        name = backbone_name(given)
        code = UsersCode.parse(given, "model.factory") if isinstance(given, str) else None
        try:
            module, own = _wrapped(code.run()() if code else given, model)
            inputs = np.zeros((2, *shape), np.float32)
            features, variables = jax.eval_shape(module.init_with_output, jax.random.key(0), inputs)
            jax.eval_shape(module.apply, variables, inputs)  # It must need no key to infer.
            hash(module)
            if own is not None:
                message = "its variables must be those that the module's `init` makes"
                chex.assert_trees_all_equal_structs(own, variables, custom_message=message)
                chex.assert_trees_all_equal_shapes(own, variables, custom_message=message)
                own = jax.tree.map(lambda array, like: np.array(array, like.dtype), own, variables)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise UsageError(
                f"cannot use the backbone {name!r} on inputs of {model.row_shape or shape}: {cause}"
            ) from error
        if features.ndim != 2 or len(features) != 2:
            raise UsageError(f"{name} must give (examples, features), but gave {features.shape}")
        if others := variables.keys() - {"params", "batch_stats"}:
            raise UsageError(f"{name} has the variables {min(others)!r}, which cannot be trained")
        return cls(given, module, own, shape)

    def digest(self, stored: str = "") -> str:
        """Returns a digest of its code, in the form of a `stored` one."""
        if isinstance(self.given, str):
            return UsersCode.parse(self.given, "model.factory").digest(stored)
        return digest_of_object(*self.module.parts())

    def probe(self) -> list[float]:
        """Returns a few outputs for made-up weights and inputs, which tell what the code computes.

        The digest cannot, since the code may import more.
        """
        rng = np.random.RandomState(0)
        inputs = rng.standard_normal((2, *self.input_shape)).astype(np.float32)

        def made_up(like: jax.ShapeDtypeStruct) -> np.ndarray:
            if like.ndim < 2:  # It may be a variance.
                return rng.uniform(0.25, 0.75, like.shape).astype(like.dtype)
            spread = (like.shape[-1] / like.size) ** 0.5
            return rng.normal(0, spread, like.shape).astype(like.dtype)

        shapes = jax.eval_shape(self.module.init, jax.random.key(0), inputs)
        with jax.default_matmul_precision("highest"):
            features = jax.jit(self.module.apply)(jax.tree.map(made_up, shapes), inputs)
        values = np.asarray(features, np.float64).ravel()
        return np.nan_to_num(rng.standard_normal((_PROBE_SIZE, len(values))) @ values).tolist()

    def require_probe(self, stored: list[float]) -> None:
        """Refuses a module that computes other features than it did when it was probed."""
        gap = np.linalg.norm(np.subtract(self.probe(), stored))
        if gap > _PROBE_TOLERANCE * np.linalg.norm(stored):
            raise UsageError(
                f"{backbone_name(self.given)} computes other features than it did in training. "
                "Restore its code, and any that it imports, or train anew."
            )


def backbone_name(given: GivenBackbone) -> str:
    """Returns what `model.factory` says of a backbone."""
    module = given[0] if isinstance(given, tuple) else given
    return module if isinstance(module, str) else type(module).__name__


def _wrapped(given: object, model: ModelSettings) -> tuple[nn.Module, Params | None]:
    """Returns the module as one of ours, and its variables as that one names them."""
    module, variables = given if isinstance(given, tuple) else (given, None)
    if isinstance(module, type):
        raise TypeError(f"it must be an instance of {module.__name__}, and not the class")
    if not isinstance(module, nn.Module):
        from spma_jax.networks.own.nnx_module import wrapped  # NNX is slow to load.

        return wrapped(module, model)
    if module.scope is not None:
        module, variables = module.unbind()
    if variables is not None:
        variables = {name: {"module": part} for name, part in flax.core.unfreeze(variables).items()}
    return LinenBackbone(module, model), variables
