"""Runs a user's NNX module inside a Linen one, which holds its variables."""

import contextvars
from dataclasses import dataclass

import flax.linen as nn
import jax
from flax import nnx

from spma_jax.networks.architectures import Params
from spma_jax.networks.layers import Training
from spma_jax.networks.own.linen_module import call_arguments, real_rows
from spma_jax.settings.run import ModelSettings

_training: contextvars.ContextVar[Training] = contextvars.ContextVar("training")


def wrapped(module: object, model: ModelSettings) -> tuple[nn.Module, Params]:
    """Returns a Linen module that runs a copy of an NNX one, and its present variables."""
    if not isinstance(module, nnx.Module):
        raise TypeError(f"it must be a Flax NNX or Linen module, not {type(module).__name__}")
    parts = _Parts.of(nnx.clone(module))
    states = {"params": parts.params, "batch_stats": parts.statistics}
    variables = {name: {"module": nnx.to_pure_dict(state)} for name, state in states.items()}
    return NnxBackbone(parts, model), variables


@dataclass(frozen=True, eq=False)
class _Parts:
    graph: nnx.GraphDef
    params: nnx.State
    rngs: nnx.State
    statistics: nnx.State  # every other variable

    @classmethod
    def of(cls, module: nnx.Module) -> "_Parts":
        graph, *states = nnx.split(module, nnx.Param, nnx.RngState, ...)
        return cls(graph, *states)


class NnxBackbone(nn.Module):
    split: _Parts
    settings: ModelSettings

    @nn.compact
    def __call__(self, inputs: jax.Array, training: Training | None = None) -> jax.Array:
        split = self.split
        params = self.variable("params", "module", nnx.to_pure_dict, split.params)
        statistics = self.variable("batch_stats", "module", nnx.to_pure_dict, split.statistics)
        key = jax.random.key(0) if training is None else self.make_rng("dropout")
        module = nnx.merge(
            split.graph,
            _filled(split.params, params.value),
            _reseeded(split.rngs, key),
            _filled(split.statistics, statistics.value),
        )
        inputs, mode = call_arguments(module, self.settings, inputs, training, rngs=nnx.Rngs(key))
        if training is None:
            module.eval()
            return module(inputs, **mode).astype("float32")
        module.train()
        for _, node in nnx.iter_graph(module):
            if type(node) is nnx.BatchNorm and self.settings.batch_norm == "masked":
                node.axis_name = node.axis_name or training.axis_name
                object.__setattr__(node, "__class__", _MaskedNorm)
        token = _training.set(training)
        try:
            features = module(inputs, **mode).astype("float32")
        finally:
            _training.reset(token)
        statistics.value = nnx.to_pure_dict(_Parts.of(module).statistics)
        return features

    @nn.nowrap
    def parts(self) -> list[object]:
        """Returns the module, and the layers whose settings only training shows."""
        module = nnx.merge(*vars(self.split).values())
        dropouts = [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.Dropout)]
        return [module, [dropout.rate for dropout in dropouts]]


class _MaskedNorm(nnx.BatchNorm):
    """A BatchNorm that leaves the rows which pad a batch out of its statistics."""

    def __call__(
        self,
        x: jax.Array,
        use_running_average: bool | None = None,
        *,
        mask: jax.Array | None = None,
    ) -> jax.Array:
        mask = real_rows(_training.get(), x) if mask is None else mask
        return super().__call__(x, use_running_average, mask=mask)


def _filled(state: nnx.State, values: Params) -> nnx.State:
    return jax.tree.unflatten(jax.tree.structure(state), jax.tree.leaves(values))


def _reseeded(rngs: nnx.State, key: jax.Array) -> nnx.State:
    """Returns the module's random streams, each with a key of its own drawn from `key`."""
    leaves, structure = jax.tree.flatten(rngs)
    for index, leaf in enumerate(leaves):
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaves[index] = jax.random.split(jax.random.fold_in(key, index), leaf.shape)
    return jax.tree.unflatten(structure, leaves)
