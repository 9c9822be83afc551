"""The backbones: ResNet-18 for images and an MLP for feature rows."""

import flax.linen as nn
import jax
from flax.typing import Initializer

from spma_jax.config.settings import DataSettings, Settings
from spma_jax.errors import UsageError
from spma_jax.models.factory import users_backbone
from spma_jax.models.layers import UNIFORM_FAN_IN, ConvNorm, Dense, Training, max_pool, relu


class BasicBlock(nn.Module):
    features: int
    stride: int

    @nn.compact
    def __call__(self, images: jax.Array, training: Training | None) -> jax.Array:
        first = ConvNorm(self.features, stride=self.stride, relu=True, name="first")
        branch = ConvNorm(self.features, name="second")(first(images, training), training)
        if self.stride != 1:
            images = ConvNorm(self.features, 1, self.stride, name="shortcut")(images, training)
        return relu(branch + images)


class ResNet18(nn.Module):
    """Maps NHWC images to 8 * `width` pooled float32 features. Feature maps are in `dtype`."""

    width: int = 64
    stem: str = "cifar"
    cifar_stem_init: Initializer = UNIFORM_FAN_IN  # the two papers differ here
    dtype: str = "float32"

    @nn.compact
    def __call__(self, images: jax.Array, training: Training | None = None) -> jax.Array:
        images = images.astype(self.dtype)
        if self.stem == "cifar":
            stem = ConvNorm(self.width, kernel_init=self.cifar_stem_init, relu=True, name="stem")
            maps = stem(images, training)
        else:
            maps = ConvNorm(self.width, 7, 2, relu=True, name="stem")(images, training)
            maps = max_pool(maps)
        for stage in range(4):
            for block in range(2):
                stride = 2 if stage > 0 and block == 0 else 1
                name = f"stage{stage + 1}_block{block + 1}"
                maps = BasicBlock(self.width * 2**stage, stride, name=name)(maps, training)
        return maps.mean((1, 2), dtype="float32")


class MLP(nn.Module):
    """Two ReLU layers on the flattened input."""

    width: int

    @nn.compact
    def __call__(self, inputs: jax.Array, training: Training | None = None) -> jax.Array:
        hidden = nn.relu(Dense(self.width, name="first")(inputs.reshape(len(inputs), -1)))
        return nn.relu(Dense(self.width, name="second")(hidden))


def build_backbone(
    settings: Settings, input_shape: tuple[int, ...], cifar_stem_init: Initializer = UNIFORM_FAN_IN
) -> nn.Module:
    """Builds the backbone that the settings name, for inputs stored with `input_shape`."""
    model = settings.model
    if model.factory:
        return users_backbone(model.factory, viewed_shape(settings.data, input_shape))
    if len(input_shape) == 1 and model.pretrained:
        raise UsageError("model.pretrained needs images, but the data is feature rows")
    if len(input_shape) == 1 or model.backbone == "mlp":
        return MLP(model.width)
    return ResNet18(model.width, model.stem, cifar_stem_init, settings.precision)


def viewed_shape(data: DataSettings, stored: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the shape that a stored input has after cropping and normalisation."""
    if len(stored) == 1:
        return stored
    sides = (data.image_size,) * 2 if data.min_crop_area else stored[:2]
    return *sides, max(stored[2], len(data.mean), len(data.std))
