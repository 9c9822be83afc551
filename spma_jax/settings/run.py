"""The settings that every protocol has. A field's comment is its entry in the config reference."""

import dataclasses
import keyword
from pathlib import Path
from typing import Annotated, Literal, Self

from spma_jax.settings.data import DataSettings
from spma_jax.settings.fields import (
    AT_MOST_EPOCHS,
    Count,
    CountOrZero,
    NonNegative,
    Positive,
    Role,
    Section,
    Seed,
    Values,
    changed,
    fields_by_path,
    rule,
    setting,
    value_at,
)
from spma_jax.system import limits

OWN = "own"  # the entry of `presets` for every method that a user has written
LAUNCH = Role.LAUNCH | Role.COMMON
OF_A_WORKDIR = LAUNCH | Role.RUNNER
_ARCHITECTURE = Role.NETWORK | Role.FROM_WEIGHTS
_ADDED = Role.NETWORK | Role.PER_METHOD  # to the backbone

_DISTINCT = rule(lambda all: 0 < len(all) == len(set(all)), "one or more values with no repeats")
_FEW = rule(lambda seeds: len(seeds) <= limits.SEEDS, f"at most {limits.SEEDS:,} values")
Epochs = Annotated[CountOrZero, AT_MOST_EPOCHS]
Backbone = Literal["resnet18", "resnet34", "resnet50", "vit", "dinov2", "bert", "mlp"]
_Activation = Literal["gelu", "gelu_tanh", "quick_gelu", "relu", "silu"]


class TextSettings(Section):
    # Put before each text; None takes the one that the encoder's repository states.
    prefix: str | None = None
    max_tokens: CountOrZero = 0  # A longer text keeps its beginning; 0 takes the repository's.
    unit_length: bool = setting(False, Role.NETWORK)  # Scales the features to length 1.
    vocabulary: CountOrZero = setting(0, Role.NETWORK)  # How many tokens the encoder knows.
    tokenizer_bytes: CountOrZero = setting(0, Role.NETWORK)  # The size of its tokenizer.json.


class ModelSettings(Section):
    # Feature rows get the MLP. From Python, it may also be a Flax module.
    backbone: Backbone = setting("resnet18", _ARCHITECTURE | Role.IMAGES)
    # 3x3, or 7x7 and two strides.
    stem: Literal["cifar", "imagenet"] = setting("cifar", _ARCHITECTURE | Role.IMAGES)
    # The channels of a ResNet's first stage, or the width of the others.
    width: Count = setting(64, _ARCHITECTURE | Role.PER_METHOD)
    feature_dim: Count = setting(128, _ADDED)  # The width of the features that SPMA and GATF see.
    # In a shift, the layer whose geometry is kept and measured.
    feature_layer: Literal["latent", "backbone"] = setting("latent", _ADDED)
    pretrained: str = setting(
        "", Role.PATH | Role.RUNNER
    )  # A hub NAME[@REVISION], a folder or a file.
    factory: str = setting("", Role.PATH | Role.RUNNER)  # Your own backbone, as FILE.py:FUNCTION.
    # Of the backbone.
    trainable: Literal["all", "lora", "adapter", "none"] = setting("all", Role.PER_METHOD)
    # Of the updates to each block's query and value.
    lora_rank: Count = setting(10, _ADDED, when=lambda model: model.trainable == "lora")
    # Of the adapter beside each block's MLP.
    adapter_width: Count = setting(64, _ADDED, when=lambda model: model.trainable == "adapter")
    depth: Count = setting(12, _ARCHITECTURE)  # A transformer's blocks.
    heads: Count = setting(1, _ARCHITECTURE)  # Its attention heads.
    patch_size: Count = setting(16, _ARCHITECTURE)  # The side of its patches, in pixels.
    norm_epsilon: Positive = setting(1e-6, _ARCHITECTURE)  # Of its LayerNorms.
    activation: _Activation = setting("gelu", _ARCHITECTURE)  # Of its MLPs.
    pooling: Literal["token", "mean"] = setting("token", _ARCHITECTURE)  # Class token, or patches.
    # In your own backbone; plain counts a batch's padding too, and each device apart.
    batch_norm: Literal["masked", "plain"] = setting("masked", Role.NETWORK)
    row_shape: tuple[Count, ...] = setting((), Role.NETWORK)  # Reshapes rows for your own backbone.
    text: TextSettings = setting(TextSettings(), Role.FROM_WEIGHTS)

    @property
    def takes_texts(self) -> bool:
        return self.backbone == "bert"

    @property
    def is_transformer(self) -> bool:
        return self.backbone in ("vit", "dinov2")

    @property
    def has_frozen_weights(self) -> bool:
        return self.trainable != "all" and bool(self.pretrained or self.factory)


class Sweep(Section):
    grid: Values = dataclasses.field(default_factory=dict)  # The values to try, by field.
    variants: Values = dataclasses.field(default_factory=dict)  # Named sets of changes.
    jobs: Count = 1  # Divides the runs among so many cluster jobs.
    index: CountOrZero = 0  # Which of those jobs this is, from 0.


class Settings(Section):
    protocol: str = setting("", Role.COMMON | Role.FIXED | Role.RUNNER)  # shift or incremental.
    # Each a name or FILE.py:NAME, and any @changes. From Python, also a `Method` or its class.
    methods: Annotated[tuple[str, ...], _DISTINCT] = setting((), OF_A_WORKDIR)
    # Each draws its own weights, batches and noise.
    seeds: Annotated[tuple[Seed, ...], _FEW, _DISTINCT] = setting((1,), OF_A_WORKDIR)
    epochs: Epochs = 200  # Of each task, or of each fine-tuning. Only an update can have 0.
    batch_size: Count = 256  # Over all devices together.
    # Of the built-in backbones.
    precision: Literal["auto", "float32", "bfloat16"] = setting(
        "auto", Role.COMMON | Role.FILLED_IN
    )
    checkpoint_seconds: NonNegative = setting(300.0, OF_A_WORKDIR)  # Between saves; 0 saves often.
    log_every: Count = setting(10, OF_A_WORKDIR)  # Steps between log lines. Every step is checked.
    steps_per_dispatch: CountOrZero = setting(0, LAUNCH)  # In one call; 0 means 10, or on a CPU 1.
    calibrate: bool = setting(True, LAUNCH)  # Records held-out scores, which give probabilities.
    # Keeps the model after every task or shift, for `export --task`.
    keep_tasks: bool = setting(False, OF_A_WORKDIR | Role.RUN_ONLY)
    wandb_project: str = setting("", OF_A_WORKDIR | Role.RUN_ONLY)  # Logs to Weights & Biases too.
    base: str = setting("", OF_A_WORKDIR)  # The built-in config that this one starts from.
    data: DataSettings = setting(DataSettings(), Role.COMMON)
    model: ModelSettings = setting(ModelSettings(), Role.COMMON | Role.FIXED)
    sweep: Sweep = setting(Sweep(), OF_A_WORKDIR | Role.FIXED)
    # Each method's own settings. They identify that method's runs, and not the workdir's.
    presets: dict[str, Values] = dataclasses.field(
        default_factory=dict, metadata={"roles": Role.LAUNCH}
    )

    def resolved(self) -> Self:
        """Returns the settings with the fields filled in that follow from others."""
        return self

    @property
    def trains_network(self) -> bool:
        return self.model.trainable != "none" or self.protocol == "shift"

    @property
    def stores_features(self) -> bool:
        """Whether methods learn from a frozen backbone's features, each computed only once."""
        is_frozen = self.model.trainable == "none" and self.model.has_frozen_weights
        return is_frozen and not self.data.is_augmented

    def without_paths(self) -> Self:
        """Returns the settings without the folders of files, which a shared model must not tell."""
        names: Values = {}
        for path, field in fields_by_path(type(self)).items():
            if Role.PATH in field.roles:
                value = value_at(self, path)
                names[path] = (
                    Path(value).name if isinstance(value, str) else [Path(v).name for v in value]
                )
        return changed(self, names)

    def preset_name(self, entry: str) -> str:
        """Returns the key in `presets` of an entry of `methods`."""
        name = as_identifier(split_variant(entry)[0])
        return name if name in self.presets else OWN


def as_identifier(method: str) -> str:
    """Returns a method's name as `presets` spells it, where pass is pass_."""
    return f"{method}_" if keyword.iskeyword(method) else method


def names_a_file(entry: str) -> bool:
    """Returns True for an entry of `methods` such as FILE.py:NAME."""
    return ".py:" in entry or entry.endswith(".py")


def split_variant(name: str) -> tuple[str, str]:
    """Returns the method and the variant of an entry in `methods`, such as gatf@no_anchor."""
    method, _, variant = name.partition("@")
    return method, variant


def join_variant(method: str, variant: str) -> str:
    return f"{method}@{variant}" if variant else method
