"""Refuses a setting that the user has given and that nothing reads.

A field is unread if each method's training comes out equal with the field's earlier value.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from spma_jax.data.dataset import View
from spma_jax.experiment.config.choices import Choices, values_of
from spma_jax.experiment.plan import MethodPlan, Plan, plan_method
from spma_jax.protocols import PROTOCOLS
from spma_jax.settings.fields import flatten, freeze, nested
from spma_jax.settings.run import Settings, preset_field, split_variant
from spma_jax.storage.format1 import stored_settings
from spma_jax.system.errors import UsageError

_AUGMENTATION = ("data.crop_padding", "data.flip", "data.trivial_augment")
_OF_IMAGES = (
    *("data.mean", "data.std", "data.image_size", "data.interpolation", "data.pixel_range"),
    *("data.central_crop", "data.min_crop_area", "data.whole_photo", "data.fit", "data.pixels"),
    *(*_AUGMENTATION, "rotation", "shift.", "model.backbone", "model.stem"),
)
_OF_ROWS = ("data.standardize", "data.row_mean", "data.row_std", "data.check_scale")
_HOLD_OUT = ("data.test_share", "data.split_seed")
# The launch, the data or the protocol reads these, whatever the method.
_ALWAYS_READ = (
    *("protocol", "methods", "seeds", "precision", "checkpoint_seconds", "log_every", "sweep."),
    *(
        "steps_per_dispatch",
        "diagnostics",
        "calibrate",
        "keep_tasks",
        "wandb_project",
        "data.",
        "base",
    ),
    *("num_tasks", "first_task_classes", "task_sizes"),
    *("model.pretrained", "model.factory", "model.trainable"),
)


def refuse_unread_in_run(
    plan: Plan, given: Settings, choices: Choices, record: Mapping[str, Any] | None
) -> None:
    """Checks the user's fields and the methods' variants, but not what a workdir has stored."""
    methods, shape, values = list(plan.methods.values()), plan.data.input_shape, flatten(given)
    has_test_set = {origin for _, origin in plan.data.describe()["scored_on"]} == {"test"}
    stored = values_of(stored_settings(record["config"])) if record else {}

    def is_read(method: MethodPlan, path: str, value: Any, old: Any) -> bool:
        return _is_read(method, path, value, old, shape, plan.stored_shape(method), False)

    for path, old in choices.changed.items():
        if path not in values or (value := values[path][0]) in (old, stored.get(path, old)):
            continue
        readers = [*methods, *_planned(plan.settings, choices.meant_for.get(path, ()))]
        if path.startswith("presets."):  # Other methods' presets are there for other launches.
            preset, _, field = path.removeprefix("presets.").partition(".")
            owners = [method for method in readers if preset_field(method.name) == preset]
            is_used = not owners or any(field not in m.preset._idle_fields() for m in owners)
        elif path in _HOLD_OUT:
            is_used = _draws(path, given, has_test_set)
        else:
            is_used = any(is_read(method, path, value, old) for method in readers)
        if not is_used:
            raise UsageError(_ignored(path, methods))
    shared, verdicts = flatten(plan.settings), dict[tuple[str, str], bool]()
    for method in methods:
        for path in method.asked & method.changes.keys():
            is_used = bool(record and method.name in record["identity"])
            is_used = is_used or is_read(method, path, method.changes[path], shared[path][0])
            key = split_variant(method.name)[0], path
            verdicts[key] = verdicts.get(key) or is_used
    # A sweep applies its grid to every method, so it is enough that one reads the field.
    read = {path for (_, path), is_used in verdicts.items() if is_used}
    for name, path in sorted(key for key in verdicts if key[1] not in read):
        raise UsageError(_ignored(path, [m for m in methods if m.name.startswith(f"{name}@")][:1]))


def refuse_unread_in_update(
    method: MethodPlan,
    old: Settings,
    shapes: tuple[tuple[int, ...], tuple[int, ...]],
    test_origin: str,
) -> None:
    """`old` are the model's settings. `shapes` are of its inputs, and of what it learns from."""
    before, now = flatten(old), flatten(method.settings)
    for path in sorted(method.asked):
        if path not in before or path.startswith("presets."):  # Those are checked as they are set.
            continue
        # No epochs is how to ask for no training.
        if (value := now[path][0]) == before[path][0] or (path, value) == ("epochs", 0):
            continue
        if path in _HOLD_OUT:
            is_used = _draws(path, method.settings, test_origin == "test")
        else:
            is_used = _is_read(method, path, value, before[path][0], *shapes, True)
        if not is_used:
            raise UsageError(_ignored(path, [method]))


def _ignored(path: str, methods: list[MethodPlan]) -> str:
    if path in _HOLD_OUT:
        return f"{path} would change nothing, since the data has a test set. Leave it out."
    names = list(dict.fromkeys(split_variant(method.name)[0] for method in methods))
    own = [f"presets.{preset_field(m.name)}.{path}" for m in methods if path in vars(m.preset)]
    advice = f"Set {own[0]} instead." if own else "Leave it out."
    return f"{path} would change nothing, since it is ignored by {', '.join(names)}. {advice}"


def _draws(path: str, settings: Settings, has_test_set: bool) -> bool:
    """Whether a field of the hold-out has its effect."""
    data = settings.data
    if path == "data.test_share":
        return not has_test_set or data.test_share == 0
    return not has_test_set or bool(data.train_per_class or data.test_per_class)


def _planned(settings: Settings, names: tuple[str, ...]) -> Iterator[MethodPlan]:
    """Yields the plans of the built-in methods among those that a config's file names."""
    for name in names:
        with contextlib.suppress(UsageError):
            yield plan_method(settings, name)


def _is_read(
    method: MethodPlan,
    path: str,
    value: Any,
    old: Any,
    input_shape: tuple[int, ...],
    stored_shape: tuple[int, ...],
    is_update: bool,
) -> bool:
    is_rows = len(input_shape) == 1
    if is_rows and path.startswith(_OF_IMAGES):
        return True  # so that one config serves for images and for their features
    if not is_rows and path in _OF_ROWS:
        return False
    if method.changes.get(path, value) != value:  # The method has set it for itself.
        return False
    if path.startswith(_ALWAYS_READ) and path not in _AUGMENTATION:
        return True
    if flatten(method.settings)[path][0] != value:  # The weights have set it.
        return False
    if path.startswith("shift."):
        return not method.settings.data.new_sources
    if path.startswith(method.preset._unread(method.settings)):
        return False

    def effect(settings: Settings) -> Any:
        changed = replace(method, settings=settings, digest="")
        training = PROTOCOLS[settings.protocol].training(changed, stored_shape, is_update)
        return training, View.for_training(settings.data, input_shape)

    try:
        return effect(method.settings) != effect(freeze(method.settings, nested({path: old})))
    except UsageError:
        return True
