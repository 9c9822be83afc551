"""Draws fresh weights on the host, since XLA would compile each layer's draw for a single use.

A layer declares a weight by `random_param`, and `init` leaves it NaN until `drawn` fills it in.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import ArrayLike

KernelInit = Literal["he_fan_out", "uniform_fan_in"]

_DRAWS = "intermediates"  # the collection that Flax leaves out unless it is asked for


@jax.tree_util.register_static
@dataclass(frozen=True)
class Distribution:
    kind: Literal["normal", "uniform"]
    scale: float  # the standard deviation, or the bound

    @classmethod
    def of_kernel(cls, init: KernelInit, shape: tuple[int, ...]) -> "Distribution":
        """Returns PyTorch's distribution for a kernel whose last axes are inputs and outputs."""
        if init == "he_fan_out":
            return cls("normal", (2 * shape[-2] / math.prod(shape)) ** 0.5)
        return cls("uniform", math.prod(shape[:-1]) ** -0.5)

    def sample(self, rng: np.random.RandomState, shape: tuple[int, ...]) -> np.ndarray:
        unit = rng.standard_normal(shape) if self.kind == "normal" else rng.uniform(-1, 1, shape)
        return (self.scale * unit).astype(np.float32)


def random_param(
    module: nn.Module, name: str, shape: tuple[int, ...], init: KernelInit | Distribution
) -> jax.Array:
    """Declares a float32 parameter of `module`, which `drawn` gives its first values."""
    if module.is_initializing() and module.is_mutable_collection(_DRAWS):
        distribution = Distribution.of_kernel(init, shape) if isinstance(init, str) else init
        module.put_variable(_DRAWS, name, distribution)
    return module.param(name, lambda _: jnp.full(shape, jnp.nan, jnp.float32))


def undrawn(module: nn.Module, shape: tuple[int, ...], seed: ArrayLike) -> dict[str, Any]:
    """Returns the variables for inputs of that shape, as `drawn` takes them. It is jittable."""
    inputs = np.zeros((1, *shape), np.float32)
    return dict(module.init(jax.random.key(seed), inputs, mutable=True))


def drawn(variables: dict[str, Any], seed: np.uint32 | np.ndarray) -> dict[str, Any]:
    """Returns the variables with every `random_param` drawn."""
    params = flatten_dict(variables.get("params", {}), keep_empty_nodes=True)
    rng = np.random.RandomState(seed)
    for path, distribution in sorted(flatten_dict(variables.get(_DRAWS, {})).items()):
        if path in params and isinstance(distribution, Distribution):
            params[path] = distribution.sample(rng, params[path].shape)
    return {"params": unflatten_dict(params), "batch_stats": variables.get("batch_stats", {})}
