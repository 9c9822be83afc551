"""The settings that every protocol has. A field's comment is its entry in the config reference."""

import dataclasses
import keyword
from collections.abc import Mapping
from typing import Annotated, Any

from spma_jax.settings.data import DataSettings
from spma_jax.settings.fields import (
    AT_MOST_EPOCHS,
    DISTINCT,
    Count,
    CountOrZero,
    NonNegative,
    Positive,
    Rule,
    Section,
    Seed,
    leaves,
    one_of,
)
from spma_jax.system import limits
from spma_jax.system.errors import UsageError

OWN = "own"  # the field of `presets` for every method that a user has written
# The methods of a workdir share their data, their kind of network and their launch.
_SAME_FOR_ALL = (
    *("protocol", "methods", "seeds", "precision", "checkpoint_seconds", "log_every", "sweep."),
    *("steps_per_dispatch", "diagnostics", "data.", "shift.", "num_tasks", "first_task_classes"),
    *("base", "model.", "task_sizes", "calibrate", "keep_tasks", "wandb_project"),
)
_FREE_FOR_EACH = (
    "model.feature_dim",
    "model.feature_layer",
    "model.trainable",
    "model.lora_rank",
    "model.adapter_width",
)
_BACKBONES = ("resnet18", "resnet34", "resnet50", "vit", "dinov2", "mlp")
_FEW = Rule(lambda seeds: len(seeds) <= limits.SEEDS, f"at most {limits.SEEDS:,} values")
_Seeds = Annotated[tuple[Seed, ...], _FEW, DISTINCT]
_Epochs = Annotated[CountOrZero, AT_MOST_EPOCHS]
_Layer = Annotated[str, one_of("latent", "backbone")]
_Activation = Annotated[str, one_of("gelu", "gelu_tanh", "quick_gelu", "relu", "silu")]
_BatchNorm = Annotated[str, one_of("masked", "plain")]


class ModelSettings(Section):
    backbone: Annotated[str, one_of(*_BACKBONES)] = "resnet18"  # Feature rows get the MLP.
    stem: Annotated[str, one_of("cifar", "imagenet")] = "cifar"  # 3x3, or 7x7 and two strides.
    width: Count = 64  # The channels of a ResNet's first stage, or the width of the others.
    feature_dim: Count = 128  # The width of the features that SPMA's and GATF's losses see.
    feature_layer: _Layer = "latent"  # In a shift, the layer whose geometry is kept and measured.
    pretrained: str = ""  # A hub NAME[@REVISION], folder or file. It sets the architecture.
    factory: str = ""  # Your own backbone, as FILE.py:FUNCTION.
    trainable: Annotated[str, one_of("all", "lora", "adapter", "none")] = "all"  # Of the backbone.
    lora_rank: Count = 10  # Of the updates to each block's query and value.
    adapter_width: Count = 64  # Of the adapter beside each block's MLP.
    depth: Count = 12  # A transformer's blocks.
    heads: Count = 1  # Its attention heads.
    patch_size: Count = 16  # The side of its patches, in pixels.
    norm_epsilon: Positive = 1e-6  # Of its LayerNorms.
    activation: _Activation = "gelu"  # Of its MLPs.
    pooling: Annotated[str, one_of("token", "mean")] = "token"  # The class token, or the patches.
    batch_norm: _BatchNorm = "masked"  # In your own backbone; plain counts a batch's padding too.

    @property
    def is_transformer(self) -> bool:
        return self.backbone in ("vit", "dinov2")

    @property
    def has_frozen_weights(self) -> bool:
        return self.trainable != "all" and bool(self.pretrained or self.factory)


class Sweep(Section):
    grid: dict[str, Any] = dataclasses.field(default_factory=dict)  # The values to try, by field.
    variants: dict[str, Any] = dataclasses.field(default_factory=dict)  # Named sets of changes.
    jobs: Count = 1  # Divides the runs among so many cluster jobs.
    index: CountOrZero = 0  # Which of those jobs this is, from 0.


class MethodSettings(Section):
    """The settings of one method. In a subclass, each annotated attribute is a config field.

    Attributes:
      replay_size: how many training examples to store for replay, in the incremental protocol.
      replay_batch_size: how many of them each step replays.
    """

    replay_size = 0
    replay_batch_size = 32

    def __post_init__(self) -> None:
        if self.replay_size < 0 or self.replay_batch_size < 1:
            raise UsageError("replay_size must be at least 0, and replay_batch_size at least 1")

    def _variants(self, presets: Any) -> Mapping[str, "MethodSettings"]:
        """Named versions of the method, such as `no_anchor` in gatf@no_anchor."""
        return {}

    def _demands(self, settings: "Settings") -> dict[str, Any]:
        """The protocol's fields that the method sets for itself, by their dotted paths."""
        return {}

    def _needs_examples(self, settings: "Settings") -> bool:
        """Whether the method learns from stored training examples."""
        return bool(self.replay_size)

    def _unread(self, settings: "Settings") -> tuple[str, ...]:
        """How the paths start of fields that the method's training holds, and yet ignores."""
        additions = {"lora": "model.lora_rank", "adapter": "model.adapter_width"}
        return tuple(path for kind, path in additions.items() if settings.model.trainable != kind)

    def _idle_fields(self) -> tuple[str, ...]:
        """The preset's own fields that its other ones switch off."""
        return ()


class Settings(Section):
    protocol: str  # shift or incremental.
    methods: Annotated[tuple[str, ...], DISTINCT]  # Each a name or FILE.py:NAME, and any @changes.
    seeds: _Seeds  # Each draws its own weights, batches and noise.
    epochs: _Epochs  # Of each task, or of each fine-tuning. Only an update can have 0.
    batch_size: Count = 256  # Over all devices together.
    precision: Annotated[str, one_of("auto", "float32", "bfloat16")] = "auto"  # Of convolutions.
    checkpoint_seconds: NonNegative = 300.0  # The time between saves; 0 saves as often as it can.
    log_every: Count = 10  # Steps between log lines. Every step is checked for non-finite terms.
    steps_per_dispatch: CountOrZero = 0  # In one call to the device; 0 means 10, or on a CPU 1.
    calibrate: bool = True  # Records held-out scores, from which a model gets its probabilities.
    keep_tasks: bool = False  # Keeps the model after every task or shift, for `export --task`.
    wandb_project: str = ""  # Logs to this project of Weights & Biases too.
    base: str = ""  # The built-in config that this one starts from. `get_config` sets it.
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    sweep: Sweep = Sweep()
    presets: Any = None  # The `MethodSettings` of each method in the protocol's registry.

    def resolved(self) -> "Settings":
        """With the fields filled in that follow from others."""
        return self

    @property
    def trains_network(self) -> bool:
        return self.model.trainable != "none" or self.protocol == "shift"

    @property
    def stores_features(self) -> bool:
        """Whether methods learn from a frozen backbone's features, each computed only once."""
        is_frozen = self.model.trainable == "none" and self.model.has_frozen_weights
        return is_frozen and not self.data.is_augmented

    def require_variable(self, path: str) -> None:
        """Refuses a field that cannot differ between the methods of one workdir."""
        is_width = path == "model.width" and not (self.model.pretrained or self.model.factory)
        if path.startswith(_SAME_FOR_ALL) and not is_width and path not in _FREE_FOR_EACH:
            raise UsageError(f"{path} must be the same for every method and variant of a workdir")


def is_own(name: str) -> bool:
    """Whether an entry of `methods` is a user's own, as FILE.py:NAME is."""
    return ".py:" in name or name.endswith(".py")


def preset_field(name: str) -> str:
    """The field of `presets` for an entry of `methods`."""
    method = split_variant(name)[0]
    return OWN if is_own(method) else method + "_" * keyword.iskeyword(method)


def changes_for(method: str, values: Mapping[str, Any]) -> list[str]:
    """Nested config values as FIELD=VALUE, without those of other methods' presets."""
    own, changes = f"presets.{preset_field(method)}.", []
    for path, value in (found := leaves(values)).items():
        # A preset's own field takes the place of a shared one of that name.
        if path.startswith(own) or not (path.startswith("presets.") or own + path in found):
            text = ",".join(map(str, value)) if isinstance(value, tuple | list) else value
            changes.append(f"{path.removeprefix(own)}={text}")
    return changes


def split_variant(name: str) -> tuple[str, str]:
    """The method and the variant of an entry in `methods`, such as gatf@no_anchor."""
    method, _, variant = name.partition("@")
    return method, variant


def join_variant(method: str, variant: str) -> str:
    return f"{method}@{variant}" if variant else method
