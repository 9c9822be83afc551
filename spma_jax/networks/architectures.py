"""A backbone with the layers that a method puts on it, and the network that holds their weights."""

import functools
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, cast

import flax.linen as nn
import jax
import numpy as np
from flax import struct

from spma_jax._maths.rows import product, unit_rows
from spma_jax.networks.backbones import Identity, ResNet, RowScale
from spma_jax.networks.draws import Distribution
from spma_jax.networks.layers import Dense, Training, folded
from spma_jax.networks.vit import INTERMEDIATES

Params = dict[str, Any]  # arrays, nested by name
HeadKind = Literal["linear", "cosine"]


class Head(NamedTuple):
    """The layer that turns features into logits."""

    kind: HeadKind = "linear"  # cosine gives each class's cosine, times a learned scale
    temperature: float = 1.0  # divides the logits

    def init(self, dim: int, turns: int, classes: int, seed: np.uint32) -> Params:
        """Returns fresh weights, with an output for each turn of each class.

        A class's draw does not depend on how many there are, so an update starts as a run would.
        """
        uniform = Distribution("uniform", dim**-0.5)
        rngs = (np.random.RandomState([int(seed), turn]) for turn in range(turns))
        drawn = np.hstack([uniform.sample(rng, (classes, dim + 1)).T for rng in rngs])
        if self.kind == "cosine":
            return {"kernel": drawn[:-1], "scale": np.ones((), np.float32)}
        return {"kernel": drawn[:-1], "bias": drawn[-1]}

    def logits(self, params: Params, features: jax.Array) -> jax.Array:
        if self.kind == "cosine":
            cosines = product(unit_rows(features), unit_rows(params["kernel"].T).T)
            return params["scale"] * cosines / self.temperature
        return (features @ params["kernel"] + params["bias"]) / self.temperature


class Embedding(nn.Module):
    """A backbone, and any layer on top of it: GATF's linear projection or SPMA's latent layer."""

    backbone: nn.Module
    top: Literal["", "projection", "latent"] = ""
    width: int = 0  # of that layer
    classes: int = 0  # Initialises a head of so many outputs too.

    @nn.compact
    def __call__(self, inputs: jax.Array, training: Training | None = None) -> jax.Array:
        features = self.backbone(inputs, training)
        if self.top == "projection":
            # Equals GATF's 1x1 convolution before the pooling, and is initialised like it.
            features = Dense(self.width, "he_fan_out", name="projection")(features)
        elif self.top == "latent":
            features = nn.relu(Dense(self.width, name="latent")(features))
        if self.classes and self.is_initializing():
            Dense(self.classes, name="head")(features)
        return features


@dataclass(frozen=True)
class Architecture:
    """What a network computes, without its weights."""

    embedding: Embedding
    head: Head
    input_shape: tuple[int, ...]  # after any crop
    skips_top: bool = False  # The features are the backbone's, and the top layer joins the head.

    @property
    def feature_module(self) -> Embedding:
        return Embedding(self.embedding.backbone) if self.skips_top else self.embedding

    @property
    def feature_dim(self) -> int:
        return _shapes(self.feature_module, self.input_shape)[0].shape[1]

    @property
    def shapes(self) -> "Network":
        """A network with a `jax.ShapeDtypeStruct` in the place of each array."""
        return self.network(_shapes(self.embedding, self.input_shape)[1])

    def network(self, variables: Params) -> "Network":
        """Returns the network of the embedding's variables. It has a head if those hold one."""
        network = dict(variables.get("params", {}))
        head = {"head": network.pop("head")} if "head" in network else {}
        return Network({"network": network} | head, variables.get("batch_stats", {}), self)


@functools.lru_cache(8)  # Tracing a deep network takes a good part of a second.
def _shapes(module: Embedding, shape: tuple[int, ...]) -> tuple[jax.ShapeDtypeStruct, Params]:
    """Returns those of one input's features, and of the variables."""
    inputs = np.zeros((1, *shape), np.float32)
    return jax.eval_shape(lambda: module.init_with_output(jax.random.key(0), inputs))


class Network(struct.PyTreeNode):
    """A pytree of a backbone and its head, in inference mode. `replace` makes a changed copy."""

    params: Params  # under "network" and "head"
    batch_stats: Params  # and the weights of a frozen backbone, where no optimizer reaches them
    architecture: Architecture = struct.field(pytree_node=False)

    def features(self, inputs: jax.Array) -> jax.Array:
        """Returns the backbone's (n, d) features."""
        return cast(jax.Array, self.architecture.feature_module.apply(self._variables, inputs))

    def intermediates(self, inputs: jax.Array) -> dict[str, tuple[jax.Array, ...]]:
        """Returns what a vision transformer with added weights computes on its way.

        "attention_inputs" has each block's (n, tokens, d), and "prompt_matches" one (n, chosen)
        array of the cosines of any prompts' keys.
        """
        module = self.architecture.feature_module
        _, found = module.apply(self._variables, inputs, mutable=INTERMEDIATES)
        return dict(found.get(INTERMEDIATES, {}).get("backbone", {}))

    def logits(self, features: jax.Array) -> jax.Array:
        """Returns the head's (n, classes) outputs."""
        if self.architecture.skips_top:
            top = self.architecture.embedding.clone(backbone=Identity())
            features = cast(jax.Array, top.apply({"params": self.params["network"]}, features))
        return self.architecture.head.logits(self.params["head"], features)

    @property
    def _variables(self) -> Params:
        return {"params": self.params["network"], "batch_stats": self.batch_stats}


def training_pass(
    network: Network, inputs: jax.Array, training: Training | None, dropout_key: jax.Array
) -> tuple[jax.Array, Params]:
    """Returns the features in training mode, or with None in inference, and the new statistics."""
    features, updated = network.architecture.feature_module.apply(
        network._variables, inputs, training, rngs={"dropout": dropout_key}, mutable=["batch_stats"]
    )
    return features, updated["batch_stats"]


def without_backbone(network: Network) -> Network:
    """Returns all that `logits` reads."""
    top = {name: part for name, part in network.params["network"].items() if name != "backbone"}
    return network.replace(params=network.params | {"network": top}, batch_stats={})


def row_scale_of(network: Network) -> RowScale | None:
    """Returns the scale of the rows, if the features are just those."""
    module = network.architecture.feature_module
    if module.top or not isinstance(module.backbone, Identity):
        return None
    return module.backbone.scale


def can_fold(network: Network) -> bool:
    return isinstance(network.architecture.embedding.backbone, ResNet)


def with_folded_norms(network: Network) -> Network:
    """Returns a ResNet with each BatchNorm folded into its kernel, for faster inference."""
    dtype = cast(ResNet, network.architecture.embedding.backbone).dtype
    weights = folded(network.params["network"], network.batch_stats, dtype)
    return network.replace(params={"network": weights}, batch_stats={})
