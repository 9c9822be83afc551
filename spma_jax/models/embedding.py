"""The networks of the incremental protocol."""

import flax.linen as nn
import jax

from spma_jax.models.layers import HE_FAN_OUT, Dense, Training


class Embedding(nn.Module):
    """A backbone and a linear projection to the features that the classes are modelled in."""

    backbone: nn.Module
    feature_dim: int

    @nn.compact
    def __call__(self, inputs: jax.Array, training: Training | None = None) -> jax.Array:
        # The same as GATF's 1x1 convolution before the pooling, and initialised as that is.
        projection = Dense(self.feature_dim, HE_FAN_OUT, name="projection")
        return projection(self.backbone(inputs, training))


class FeatureMap(nn.Module):
    """An MLP from one feature space to another: GATF's distiller, and its residual."""

    hidden: int

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        hidden = nn.gelu(Dense(self.hidden, name="first")(features), approximate=False)
        return Dense(features.shape[-1], name="last")(hidden)
