"""Builds each named incremental method from the settings."""

from dataclasses import replace
from typing import Any

from spma_jax.config.baselines import Schedule
from spma_jax.config.fields import share_of
from spma_jax.config.incremental import IncrementalSettings, PlusPreset, TransportPreset
from spma_jax.config.settings import split_variant
from spma_jax.methods.baselines import BASELINES
from spma_jax.methods.baselines.baseline import Baseline, Recipe
from spma_jax.methods.gatf import MAPS, AdapterFinetuning, Gatf
from spma_jax.methods.gaussian_classes import GaussianClasses
from spma_jax.methods.hooked import Hooked, HookedTraining
from spma_jax.methods.interface import Method
from spma_jax.methods.new_classes import TURNS, NewClasses
from spma_jax.methods.optimizer import Descent
from spma_jax.methods.pooled_classes import PooledClasses
from spma_jax.methods.strategy import Stage, Strategy
from spma_jax.models.backbones import build_backbone, viewed_shape
from spma_jax.models.embedding import Embedding, Head
from spma_jax.models.layers import HE_FAN_OUT


def build_strategy(
    name: str,
    settings: IncrementalSettings,
    shape: tuple[int, ...],
    num_classes: int,
    own: Method | None = None,
) -> Strategy:
    """For stored inputs of that shape. `own` is the user's method, if `name` means one."""
    settings = settings.of(name)
    preset, backbone = settings.preset(name), build_backbone(settings, shape, HE_FAN_OUT)
    if len(shape) == 1:
        settings = replace(settings, rotation=False)
    projected = _plain(settings, Embedding(backbone, settings.model.feature_dim), num_classes)
    if isinstance(preset, TransportPreset):
        preset.require_an_adapter(name)
        return GaussianClasses(*_anchored(preset, settings, projected), settings.classifier)
    shape = viewed_shape(settings.data, shape)
    unprojected = Embedding.unprojected(backbone, shape)
    if isinstance(preset, PlusPreset):
        no_adapter = TransportPreset(solver="none", anchoring=preset.anchoring, calibration=0.0)
        return PooledClasses(*_anchored(no_adapter, settings, projected), unprojected, preset)
    plain = _plain(settings, unprojected, num_classes)
    method = own or BASELINES[split_variant(name)[0]](preset)
    strategy = _hooked(method, preset, settings, plain, shape)
    if own:
        strategy.rehearse()
    return strategy


def _plain(settings: IncrementalSettings, network: Embedding, num_classes: int) -> NewClasses:
    """A later task, by cross-entropy alone."""
    maps = ((name, settings.transport.rate_factor) for name in MAPS)
    descent = Descent(
        settings.learning_rate,
        _milestones(settings.epochs, settings.milestones),
        settings.momentum,
        settings.weight_decay,
        settings.clip_norm,
        (("head", settings.head_rate_factor), *maps),
    )
    return NewClasses(
        network,
        Head(),
        num_classes,
        descent,
        warmup_epochs=share_of(settings.epochs, settings.warmup),
        anti_collapse=0.0,
        anti_collapse_beta=settings.anti_collapse_beta,
        rotation=False,
        frozen_statistics=settings.frozen_statistics,
    )


def _first(plain: NewClasses, settings: IncrementalSettings, *, rotates: bool) -> NewClasses:
    descent = replace(plain.descent, learning_rate=settings.first_learning_rate)
    return replace(plain, descent=descent, rotation=rotates and settings.rotation)


def _anchored(
    preset: TransportPreset, settings: IncrementalSettings, plain: NewClasses
) -> tuple[NewClasses, tuple[Stage, ...]]:
    """How GATF's family trains the first task, and the others."""
    plain, transport = replace(plain, anti_collapse=settings.anti_collapse), settings.transport
    shared: dict[str, Any] = vars(plain) | {"preset": preset, "settings": transport}
    stages = [Stage("network", Gatf(**shared), settings.epochs, settings.batch_size)]
    if preset.finetune_adapter:
        shared["descent"] = replace(
            plain.descent,
            learning_rate=transport.finetune_learning_rate,
            milestones=transport.finetune_milestones,
            rate_factors=(),
        )
        epochs = max(settings.epochs // 2, 1)
        stages.append(Stage("adapter", AdapterFinetuning(**shared), epochs, settings.batch_size))
    return _first(plain, settings, rotates=True), tuple(stages)


def _hooked(
    method: Method,
    preset: Any,
    settings: IncrementalSettings,
    plain: NewClasses,
    shape: tuple[int, ...],
) -> Hooked:
    recipe = method.recipe if isinstance(method, Baseline) else Recipe()
    later = plain = replace(plain, head=recipe.head)
    first = _first(plain, settings, rotates=recipe.rotates_first_task)
    epochs, batch_size = settings.epochs, settings.batch_size
    if recipe.revisits_old_tasks:
        later = first
    elif isinstance(preset, Schedule):
        epochs = max(share_of(epochs, preset.epoch_share), 1)
        batch_size = max(share_of(batch_size, preset.batch_share), 1)
        later = replace(later, descent=_descent(preset, epochs, settings.momentum), warmup_epochs=0)
    later = replace(
        later,
        descent=replace(later.descent, frozen_norms=recipe.frozen_norms, spares_idle_heads=True),
        frozen_statistics=later.frozen_statistics or recipe.frozen_norms,
        rotation=recipe.rotates_later_tasks and settings.rotation,
    )
    images = batch_size // TURNS if later.rotation else batch_size
    stage = Stage("network", HookedTraining(**vars(later), method=method), epochs, images)
    return Hooked(
        first,
        () if recipe.frozen_backbone else (stage,),
        method,
        replace(plain, rotation=later.rotation),
        shape,
        revisits_old_tasks=recipe.revisits_old_tasks,
        shared_training=repr(recipe.trains_as) if recipe.trains_as else "",
    )


def _descent(preset: Schedule, epochs: int, momentum: float) -> Descent:
    return Descent(
        preset.learning_rate,
        _milestones(epochs, preset.milestones),
        momentum,
        preset.weight_decay,
        preset.clip_norm,
        (("head", preset.head_rate_factor),),
        adam=preset.optimizer == "adam",
    )


def _milestones(epochs: int, shares: tuple[float, ...]) -> tuple[int, ...]:
    # However short a run, its first epoch has the full rate.
    return tuple(max(share_of(epochs, share), 1) for share in shares)
