"""SPMA's network: a backbone, a latent layer and one classifier for old and new data."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax

from spma_jax.models.layers import Dense, Training


class Outputs(NamedTuple):
    features: Any  # (n, feature_dim)
    logits: Any  # (n, classes)


class Classifier(nn.Module):
    backbone: nn.Module
    feature_dim: int
    num_classes: int

    @nn.compact
    def __call__(self, inputs: jax.Array, training: Training | None = None) -> Outputs:
        features = nn.relu(Dense(self.feature_dim, name="latent")(self.backbone(inputs, training)))
        return Outputs(features, Dense(self.num_classes, name="head")(features))
