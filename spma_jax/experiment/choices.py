"""Tells what the user chose from what a config merely has. Unread choices are refused."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Collection, Mapping

from ml_collections import ConfigDict

from spma_jax.experiment.config.loading import Objects, as_written, to_settings
from spma_jax.experiment.plan import Plan
from spma_jax.model.learning import effects
from spma_jax.model.recipes.defaults import declared, defaults
from spma_jax.model.recipes.recipe import resolve
from spma_jax.settings.fields import Role, Values, changed, leaves, values_of
from spma_jax.settings.identity import config_values
from spma_jax.settings.run import OWN, Settings, names_a_file
from spma_jax.storage.format1 import stored_settings
from spma_jax.storage.records import Json
from spma_jax.system.errors import UsageError, brief

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Choices:
    """The fields of a config that the user has set, by a flag, in a file or in Python."""

    changed: Values  # for each field that differs from the base config, the base's value
    stated: frozenset[str]  # those, and any that a flag or a file sets to the base's value
    # For a field of the user's own file, the methods that the file names.
    meant_for: Mapping[str, tuple[str, ...]]

    @classmethod
    def of(
        cls, config: ConfigDict, written: Values | None = None, flags: Collection[str] = ()
    ) -> "Choices":
        """Returns them, given the values that the config's file sets, and the paths set since."""
        settings = to_settings(config)
        base = to_settings(as_written(settings.base)) if settings.base else None
        usual, now = values_of(base or defaults(settings.protocol)), values_of(settings)
        differing = {path: usual.get(path) for path in now if now[path] != usual.get(path)}
        if Objects.of(config).backbone is not None:  # It counts as model.factory.
            differing.pop("model.backbone", None)
        written = config.to_dict() if written is None else written
        # A completed config has every field, `base` among them, whatever its user has set.
        in_file = set() if "base" in written else leaves(written).keys() - set(flags)
        named = written.get("methods", defaults(settings.protocol).methods)
        methods = tuple(name for name in named if isinstance(name, str))
        return cls(
            differing, frozenset({*differing, *in_file, *flags}), dict.fromkeys(in_file, methods)
        )

    def resumed(self, given: Settings, record: Json, started: Collection[str]) -> Settings:
        """Returns `given` with a workdir's stored values, wherever the user has stated none.

        `record` is the workdir's config.json, which later refuses a choice that contradicts it.
        Only the `started` methods, which have a checkpoint or a result, keep their presets.
        """
        if record["config"]["protocol"] != given.protocol:
            return given
        now, stored = values_of(given), values_of(stored_settings(record["config"]))
        roles = {path: field.roles for path, field in declared(given.protocol).items()}
        met = tuple(f"presets.{name}." for name in map(given.preset_name, started) if name != OWN)
        kept = {
            path: value
            for path, value in stored.items()
            if (
                path.startswith(met)
                if path.startswith("presets.")
                else Role.LAUNCH not in roles.get(path, Role.LAUNCH)
            )
        }
        # A user's own methods share one preset, which can follow the stored values of only one.
        files = [entry for entry in given.methods if names_a_file(entry)]
        for name in started:
            is_only_own = len(files) == 1 and f"/{files[0]}".endswith(f"/{name}")
            if "@" not in name and (is_only_own or given.preset_name(name) != OWN):
                values = config_values(record["identity"], name, given.preset_name(name))
                kept |= {
                    path: value for path, value in values.items() if path.startswith("presets.")
                }
        kept = {
            p: v for p, v in kept.items() if p not in self.stated and not p.startswith("data.row_")
        }
        settings = changed(given, kept)
        derived = Role.FILLED_IN | (Role.FROM_WEIGHTS if settings.model.pretrained else Role.NONE)
        differing = [
            f"{path}={brief(value)}"
            for path, value in values_of(settings).items()
            if now.get(path, value) != value and not roles.get(path, Role.NONE) & derived
        ]
        if differing:
            logger.warning(
                f"this workdir keeps the settings that it stored: {', '.join(differing)}"
            )
        return settings

    def refuse_unread(self, plan: Plan, given: Settings, record: Json | None) -> None:
        """Refuses a field or a variant that no method reads, unless the workdir has stored it."""
        recipes = list(plan.recipes.values())
        values = values_of(given)
        shared = values_of(plan.settings)
        has_test_set = {origin for _, origin in plan.data.describe()["scored_on"]} == {"test"}
        stored = values_of(stored_settings(record["config"])) if record else {}

        has_images = len(plan.data.input_shape) > 1
        build = functools.partial(plan.backbone.learner, classes=2)
        is_read = functools.partial(effects.is_read, build=build, has_images=has_images)

        for path, old in self.changed.items():
            if path.startswith("sweep.") or values[path] in (old, stored.get(path, old)):
                continue
            readers = list(recipes)
            for name in self.meant_for.get(path, ()):
                with contextlib.suppress(UsageError):  # Only built-in methods resolve by name.
                    readers.append(resolve(plan.settings, name))
            if path.startswith("presets."):  # Other methods' presets are there for other launches.
                _, preset, field = path.split(".", 2)
                owners = [recipe for recipe in readers if recipe.preset_name == preset]
                is_used = not owners or any(effects.is_preset_read(each, field) for each in owners)
            else:
                is_used = any(is_read(recipe, path, values[path], old) for recipe in readers)
                is_used = is_used and effects.is_split_read(given, path, has_test_set, has_images)
            if not is_used:
                raise effects.unread_error(path, recipes)

        # A sweep applies its grid to every method, so it is enough that one reads the field.
        varied = [(path, each) for each in recipes for path in each.asked & each.changes.keys()]
        for path in sorted({path for path, _ in varied}):
            readers = [recipe for other, recipe in varied if other == path]
            if not any(
                (record and each.name in record["identity"])
                or is_read(each, path, each.changes[path], shared[path])
                for each in readers
            ):
                raise effects.unread_error(path, readers[:1])
