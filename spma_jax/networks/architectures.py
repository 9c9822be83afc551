"""A backbone with the layers that a method puts on it, and the network that holds their weights."""

import functools
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike

from spma_jax._maths.rows import product, unit_rows
from spma_jax.networks.backbones import Identity, ResNet
from spma_jax.networks.layers import HE_FAN_OUT, Dense, Training, folded

Params = dict[str, Any]  # arrays, nested by name
HeadKind = Literal["linear", "cosine"]


class Head(NamedTuple):
    """The layer that turns features into logits."""

    kind: HeadKind = "linear"  # cosine gives each class's cosine, times a learned scale
    temperature: float = 1.0  # divides the logits

    def init(self, dim: int, turns: int, classes: int, seed: ArrayLike) -> Params:
        """Returns fresh weights, with an output for each turn of each class.

        A class's draw does not depend on how many there are, so an update starts as a run would.
        """

        def column(turn: jax.Array, label: jax.Array) -> jax.Array:
            key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), turn), label)
            return dim**-0.5 * jax.random.uniform(key, (dim + 1,), "float32", minval=-1)

        drawn = jax.vmap(column, out_axes=1)(*np.indices((turns, classes)).reshape(2, -1))
        if self.kind == "cosine":
            return {"kernel": drawn[:-1], "scale": jnp.ones((), "float32")}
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
            features = Dense(self.width, HE_FAN_OUT, name="projection")(features)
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

    @functools.cached_property
    def feature_dim(self) -> int:
        initialise = self.feature_module.init_with_output
        inputs = np.zeros((1, *self.input_shape), "f")
        return jax.eval_shape(initialise, jax.random.key(0), inputs)[0].shape[1]

    def init(self, seed: ArrayLike) -> "Network":
        """Returns a network of fresh weights. It has a head only if the embedding draws one."""
        inputs = np.zeros((1, *self.input_shape), np.float32)
        variables = self.embedding.init(jax.random.key(seed), inputs)
        network = dict(variables.get("params", {}))
        head = {"head": network.pop("head")} if "head" in network else {}
        return Network({"network": network} | head, variables.get("batch_stats", {}), self)


class Network(struct.PyTreeNode):
    """A pytree of a backbone and its head, in inference mode. `replace` makes a changed copy."""

    params: Params  # under "network" and "head"
    batch_stats: Params  # and the weights of a frozen backbone, where no optimizer reaches them
    architecture: Architecture = struct.field(pytree_node=False)

    def features(self, inputs: jax.Array) -> jax.Array:
        """Returns the backbone's (n, d) features."""
        return cast(jax.Array, self.architecture.feature_module.apply(self._variables, inputs))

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


def can_fold(network: Network) -> bool:
    return isinstance(network.architecture.embedding.backbone, ResNet)


def with_folded_norms(network: Network) -> Network:
    """Returns a ResNet with each BatchNorm folded into its kernel, for faster inference."""
    dtype = cast(ResNet, network.architecture.embedding.backbone).dtype
    weights = folded(network.params["network"], network.batch_stats, dtype)
    return network.replace(params={"network": weights}, batch_stats={})
