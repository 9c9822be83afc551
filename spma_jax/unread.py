"""Warns of a setting that the user has given and that nothing reads.

A field is unread if each method's training comes out equal with the field's earlier value.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from spma_jax.config.fields import flatten, freeze, nested
from spma_jax.config.settings import Settings, preset_field, split_variant
from spma_jax.data.dataset import View
from spma_jax.errors import UsageError
from spma_jax.plan import MethodPlan, Plan, plan_method
from spma_jax.protocols import PROTOCOLS

logger = logging.getLogger(__name__)

_AUGMENTATION = ("data.crop_padding", "data.flip", "data.trivial_augment")
_OF_IMAGES = (
    *("data.mean", "data.std", "data.image_size", "data.interpolation", "data.pixel_range"),
    *("data.central_crop", "data.min_crop_area", "data.whole_photo"),
)
_OF_ROWS = ("data.standardize", "data.row_mean", "data.row_std")
_HOLD_OUT = ("data.test_share", "data.split_seed")
# The launch, the data or the protocol reads these, whatever the method.
_ALWAYS_READ = (
    *("protocol", "methods", "seeds", "precision", "checkpoint_seconds", "log_every", "sweep."),
    *("steps_per_dispatch", "diagnostics", "calibrate", "keep_tasks", "wandb_project", "data."),
    *("num_tasks", "first_task_classes", "task_sizes"),
    *("model.pretrained", "model.factory", "model.trainable"),
)


def warn_of_unread_in_run(plan: Plan, given: Settings, replaced: Mapping[str, Any]) -> None:
    """Of the flags, which have `replaced` the config's values, and of the methods' variants."""
    methods, shape, values = plan.methods.values(), plan.data.input_shape, flatten(given)
    origins = {origin for _, origin in plan.data.describe()["scored_on"]}

    def is_read(method: MethodPlan, path: str, value: Any, old: Any) -> bool:
        return _is_read(method, path, value, old, shape, plan.stored_shape(method), False)

    for path, old in replaced.items():
        if path not in values or (value := values[path][0]) == old:
            continue
        if path.startswith("presets."):
            earlier = freeze(plan.settings, nested({path: old}))
            is_used = any(_reads_preset(method, path, earlier) for method in methods)
        elif path in _HOLD_OUT:
            is_used = origins != {"test"}
        else:
            is_used = any(is_read(method, path, value, old) for method in methods)
        if not is_used:
            logger.warning(f"{path} changes nothing, since no method of this run reads it")
    shared, verdicts = flatten(plan.settings), dict[tuple[str, str], bool]()
    for method in methods:
        for path in method.asked & method.changes.keys():
            key = split_variant(method.name)[0], path
            verdicts[key] = verdicts.get(key) or is_read(
                method, path, method.changes[path], shared[path][0]
            )
    for name, path in sorted(key for key, is_used in verdicts.items() if not is_used):
        logger.warning(f"{path} changes nothing in the variants of {name}, which does not read it")


def warn_of_unread_in_update(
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
            is_used = test_origin != "test"
        else:
            is_used = _is_read(method, path, value, before[path][0], *shapes, True)
        if not is_used:
            field = path.rpartition(".")[2]
            hint = f" It has presets.{preset_field(method.name)}.{field}." * (
                field in vars(method.preset)
            )
            logger.warning(f"{path} changes nothing in this update by {method.name}.{hint}")


def _reads_preset(method: MethodPlan, path: str, earlier: Settings) -> bool:
    if method.digest:
        return path.startswith("presets.own.")
    try:
        return plan_method(earlier, method.name).preset != method.preset
    except UsageError:
        return True


def _is_read(
    method: MethodPlan,
    path: str,
    value: Any,
    old: Any,
    input_shape: tuple[int, ...],
    stored_shape: tuple[int, ...],
    is_update: bool,
) -> bool:
    if path in (_OF_ROWS if len(input_shape) > 1 else _OF_IMAGES):
        return False
    if path.startswith(_ALWAYS_READ) and path not in _AUGMENTATION:
        return True
    if flatten(method.settings)[path][0] != value:  # The method or the weights have set it.
        return False
    if path.startswith("shift."):
        return len(input_shape) > 1 and not method.settings.data.new_sources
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
