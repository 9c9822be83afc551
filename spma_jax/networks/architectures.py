"""What each protocol puts on a backbone: SPMA's classifier, and GATF's embedding and heads."""

from typing import Any, NamedTuple, cast

import flax.linen as nn
import jax
import numpy as np

from spma_jax._maths.rows import product, unit_rows
from spma_jax.networks.layers import HE_FAN_OUT, UNIFORM_FAN_IN, Dense, Training


class Outputs(NamedTuple):
    features: Any  # (n, feature_dim)
    logits: Any  # (n, classes)


class Classifier(nn.Module):
    """A backbone, a latent layer and one head for old and new data."""

    backbone: nn.Module
    feature_dim: int
    num_classes: int
    feature_layer: str = "latent"  # or "backbone", whose output then counts as the features

    @nn.compact
    def __call__(self, inputs: jax.Array, training: Training | None = None) -> Outputs:
        pooled = self.backbone(inputs, training)
        latent = nn.relu(Dense(self.feature_dim, name="latent")(pooled))
        logits = Dense(self.num_classes, name="head")(latent)
        return Outputs(latent if self.feature_layer == "latent" else pooled, logits)


class Embedding(nn.Module):
    """A backbone and a linear projection to the features that the classes are modelled in."""

    backbone: nn.Module
    feature_dim: int
    projects: bool = True

    @classmethod
    def unprojected(cls, backbone: nn.Module, input_shape: tuple[int, ...]) -> "Embedding":
        """Builds an embedding with no projection, as in the baselines' papers."""
        inputs = np.zeros((1, *input_shape), np.float32)
        features, _ = jax.eval_shape(backbone.init_with_output, jax.random.key(0), inputs)
        return cls(backbone, features.shape[1], projects=False)

    @nn.compact
    def __call__(self, inputs: jax.Array, training: Training | None = None) -> jax.Array:
        if not self.projects:
            return self.backbone(inputs, training)
        # Equals GATF's 1x1 convolution before the pooling, and is initialised like it.
        projection = Dense(self.feature_dim, HE_FAN_OUT, name="projection")
        return projection(self.backbone(inputs, training))


class Head(NamedTuple):
    """How features become logits."""

    kind: str = "linear"
    temperature: float = 1.0

    def module(self, outputs: int) -> nn.Module:
        return Cosine(outputs) if self.kind == "cosine" else Dense(outputs)

    def logits(self, params: dict[str, Any], features: jax.Array) -> jax.Array:
        module = self.module(params["kernel"].shape[1])
        return cast(jax.Array, module.apply({"params": params}, features)) / self.temperature


class Cosine(nn.Module):
    """A head whose logits are the cosines with each class's vector, times a learned scale."""

    features: int

    @nn.compact
    def __call__(self, rows: jax.Array) -> jax.Array:
        kernel = self.param("kernel", UNIFORM_FAN_IN, (rows.shape[-1], self.features))
        scale = self.param("scale", nn.initializers.ones, (), "float32")
        return scale * product(unit_rows(rows), unit_rows(kernel.T).T)


class FeatureMap(nn.Module):
    """An MLP from one feature space to another: GATF's distiller, and its residual."""

    hidden: int

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        hidden = nn.gelu(Dense(self.hidden, name="first")(features), approximate=False)
        return Dense(features.shape[-1], name="last")(hidden)
