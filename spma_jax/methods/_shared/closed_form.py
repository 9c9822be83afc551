"""What the methods share that train no network after the first task."""

import chex
import jax
import jax.numpy as jnp

from spma_jax._maths.rows import product, unit_rows
from spma_jax.method import Head, Layers, Memory, Method, MethodSettings, Phase, setting
from spma_jax.networks.architectures import HeadKind
from spma_jax.settings.fields import Values
from spma_jax.settings.run import Settings as Config
from spma_jax.system.errors import UsageError


class FrozenAfterFirstTask(Method[Memory]):
    """Learns each later task in `end_task` alone."""

    @property
    def trains_backbone(self) -> bool:
        """If not, it is frozen from the start, whatever `model.trainable` says."""
        return True

    def layers(self) -> Layers:
        return Layers(Head(getattr(self.settings, "head", "linear")), keeps_head=False)

    def later_phases(self, phase: Phase) -> list[Phase]:
        return []

    def config_changes(self, config: Config) -> Values:
        if self.trains_backbone and config.model.trainable != "none":
            return {}
        # Nothing trains, so nothing is augmented, and the features can be stored.
        plain = dict(crop_padding=0, flip=False, trivial_augment=False, min_crop_area=0.0)
        plain["central_crop"] = config.data.has_border
        return {"model.trainable": "none"} | {f"data.{name}": v for name, v in plain.items()}


class ClosedForm(FrozenAfterFirstTask[Memory]):
    """The base of a head that keeps sums of frozen features, and so takes examples in any order.

    A subclass gives `init_memory`, `end_task` and `scores`.
    """

    class Settings(MethodSettings):
        adapt: bool = (
            False  # Trains what `model.trainable` names on the first task, before it freezes.
        )
        # Trains that task, and is then thrown away.
        head: HeadKind = setting("cosine", when=lambda settings: settings.adapt)

    settings: Settings
    adds_to_known_classes = True

    @property
    def trains_backbone(self) -> bool:
        return self.settings.adapt

    def config_changes(self, config: Config) -> Values:
        if self.settings.adapt and config.model.trainable == "none":
            raise UsageError("adapt=True has nothing to train: set model.trainable=adapter or lora")
        return super().config_changes(config)


def mean_cosines(
    features: jax.Array, means: chex.Array, counts: chex.Array, fair: bool
) -> jax.Array:
    """Returns the cosine with each class mean: a familiarity whose scale outlasts updates.

    The mean of few examples is noisy, and so lies further from its class. `fair` allows for that.
    """
    cosines = product(unit_rows(features), unit_rows(means).T)
    if fair:
        cosines = 1 - (1 - cosines) * jax.lax.rsqrt(1 + 1 / jnp.maximum(counts, 1))
    return jnp.where(counts > 0, cosines, -1)
