"""The settings of an update: the model's own, with the changes that it can honour."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import optax

from spma_jax.model.loaded import Loaded
from spma_jax.model.recipes.defaults import declared, field_at, with_values
from spma_jax.model.recipes.recipe import Recipe
from spma_jax.settings.fields import Role, Text, Values, changed, fields_of, leaves, value_at
from spma_jax.settings.run import Settings, split_variant
from spma_jax.storage.records import Json
from spma_jax.system.errors import UsageError, unknown


def as_changes(config: Mapping[str, object] | None) -> Values:
    """Returns a program's config fields by their paths. A single value may stand for a tuple."""
    return {
        path: value if isinstance(value, tuple | list) else Text(value)
        for path, value in leaves(config or {}).items()
    }


def as_optimizer(given: Any) -> optax.GradientTransformation | None:
    """Returns an optimizer as a plain transformation, which `optax.MultiSteps` is not."""
    if given is not None and not (hasattr(given, "init") and hasattr(given, "update")):
        raise UsageError(f"optimizer must be one of optax's, as optax.adam(1e-3) is, not {given!r}")
    return given and optax.GradientTransformation(given.init, given.update)


@contextlib.contextmanager
def with_python_advice() -> Iterator[None]:
    """Rewrites the flags that an error advises as the `config` of `fit` and `update`."""

    def as_argument(flag: re.Match[str]) -> str:
        value = flag[2] if flag[2] in ("True", "False") else f'"{flag[2]}"'
        return f'config={{"{flag[1]}": {value}}}'

    try:
        yield
    except UsageError as error:
        error.args = (re.sub(r"--config\.([\w.]+)=(\w+)", as_argument, str(error)),)
        raise


def recipe_of_update(
    model: Loaded, changes: Values, schedule: Values, record: Json | None
) -> Recipe:
    """Returns the update's recipe. `record` is that of an update which is being resumed."""
    old, resumed = model.settings, record["config"]["data"] if record else {}
    # The first run's caps and validation were for its own data.
    data = dict(
        train_per_class=0,
        test_per_class=0,
        validation=False,
        test_share=resumed.get("test_share", 0.0),
    )
    if (
        record or model.file.stored.get("format_version") == 1
    ):  # Its new labels are checked like any.
        data["labels"] = resumed.get("labels", "checked")
    changes = {_path_of(name, model): value for name, value in changes.items()}
    for path in changes:
        if Role.FIXED in field_at(old.protocol, path).roles and not path.startswith("presets."):
            advice = "The model was built with it. Leave it out, or train a new model."
            if path in ("data.source", "data.new_sources"):
                advice = "Give the new examples by --data, or in Python as the first argument."
            raise UsageError(f"an update cannot change {path}. {advice}")
    settings = with_values(changed(old, {"data": data}), schedule | changes)
    if len(settings.methods) > 1 or len(settings.seeds) > 1:
        raise UsageError("an update takes one method and one seed")
    if settings.precision == "auto":
        settings = replace(settings, precision=old.precision)
    (name,) = settings.methods
    variant = model.recipe(settings, name, changes)
    own = f"presets.{variant.preset_name}."
    in_name = [change.partition("=")[0] for change in name.split("@") if "=" in change]
    for path in (
        *changes,
        *(own + field if field in variant.preset else field for field in in_name),
    ):
        if path.startswith("presets.") and not path.startswith(own):
            raise UsageError(
                f"this update trains {name}, which does not read {path}. Leave it out."
            )
        if path.startswith(own) and path.removeprefix(own) not in variant.preset:
            raise unknown("config field", path, [own + field for field in variant.preset])
        if Role.RUN_ONLY in field_at(old.protocol, path).roles:
            raise UsageError(
                f"an update does not read {path}, which is only for `train`. Leave it out."
            )
    if variant.settings.model != old.model:
        raise UsageError(
            f"an update cannot change the model, as {name} does. Choose another method, or train "
            "a new model."
        )
    if variant.settings.stores_features != old.stores_features:
        raise UsageError(
            "on a frozen backbone, an update cannot switch augmentation on or off. Leave those "
            "fields out, or train a new model."
        )
    return replace(model.recipe(variant.as_settings(), split_variant(name)[0]), asked=variant.asked)


def _path_of(name: str, model: Loaded) -> str:
    """Returns the config field that a name means. It may be one of the method's keywords."""
    recipe = model.learner.recipe
    field = fields_of(recipe.own.kind.Settings if recipe.own else type(recipe.method.settings)).get(
        name
    )
    if field is None or name in declared(model.settings.protocol):
        return name
    return field.shared or f"presets.{recipe.preset_name}.{name}"


def settings_to_store(used: Settings, old: Settings) -> Settings:
    """Returns the settings for later updates, without those that were for this one's data alone."""
    once = [path for path, field in declared(old.protocol).items() if Role.ONCE in field.roles]
    return changed(
        used, {path: value_at(old, path) for path in once} | {"epochs": used.epochs or old.epochs}
    )
