"""Resolves a config, once and before any work, into the plan that all later code only reads."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Generic, Protocol

from typing_extensions import TypeVar

from spma_jax.data.texts import Tokenize
from spma_jax.experiment.config.loading import Objects
from spma_jax.experiment.config.sweeps import report_idle_axes, rows_of, share_of_job
from spma_jax.model.learning.start import (
    Backbone,
    FirstData,
    for_data,
    tokenizer_of,
    with_pretrained,
)
from spma_jax.model.recipes.defaults import defaults
from spma_jax.model.recipes.own_method import OwnMethod
from spma_jax.model.recipes.recipe import Recipe, identity_of, resolve
from spma_jax.networks.pretrained.checkpoint import digest_of
from spma_jax.settings.identity import Identity, content_key
from spma_jax.settings.run import OWN, Settings, join_variant, names_a_file, split_variant
from spma_jax.storage.records import Json
from spma_jax.system import limits
from spma_jax.system.errors import UsageError, unknown
from spma_jax.system.users_code import UsersCode


class Described(FirstData, Protocol):
    """What the runner asks of any protocol's data."""

    @property
    def class_names(self) -> tuple[str, ...]: ...
    @property
    def input_shape(self) -> tuple[int, ...]: ...
    def describe(self) -> Json: ...


Data = TypeVar("Data", bound=Described, default=Described, covariant=True)

# A method's name is also that of its folders, and of its part of the workdir's identity.
_RESERVED = ("first", "shared", "shared-networks", "teacher", OWN)


@dataclass(frozen=True)
class Plan(Generic[Data]):
    settings: Settings
    recipes: Mapping[str, Recipe]  # by the names that results give them
    runs: Mapping[int, list[str]]  # the methods that this job trains for each seed
    data: Data  # as the protocol reads it
    backbone: Backbone
    identity: Identity
    given: Settings  # from which `make_plan` made it


def make_plan(
    given: Settings,
    objects: Objects,
    read_data: Callable[[Settings, Tokenize | None], tuple[Data, dict[str, str]]],
    stored: Identity | None,
) -> Plan[Data]:
    """Returns the plan of the settings. `stored` is the workdir's identity, unless it is new."""
    as_given, given, shared = given, given.resolved(), stored and stored.get("shared", {})
    report_idle_axes(given)
    entries = _entries(given, objects)
    draft, weights, digest = with_pretrained(replace(given, methods=tuple(entries)), shared)
    digests = {"model.pretrained": digest} if digest else {}
    backbone = draft.model.factory or None if objects.backbone is None else objects.backbone
    if isinstance(backbone, str):
        UsersCode.parse(backbone, "model.factory")

    def resolved(settings: Settings) -> dict[str, Recipe]:
        known = {name: (stored or {}).get(name, {}).get(content_key(name), "") for name in entries}
        return {n: resolve(settings, n, own, stored_digest=known[n]) for n, own in entries.items()}

    # Data can take minutes to read, so mistakes in the methods come first.
    drafts = list(resolved(draft).values())
    _check_methods(draft, drafts)
    runs = share_of_job(draft)
    data, data_digests = read_data(draft, tokenizer_of(draft, weights))
    settings = for_data(draft, data, any(each.settings.stores_features for each in drafts), shared)
    recipes = resolved(settings)
    start = Backbone.of(settings, recipes.values(), data.input_shape, weights, backbone)
    if start.own:
        digests["model.factory"] = start.own.digest(
            (shared or {}).get(content_key("model.factory"), "")
        )
        if start.weights is not None:
            digests["model.pretrained"] = digest_of(start.weights)
    identity = identity_of(settings, recipes.values(), data_digests | digests)
    return Plan(settings, recipes, runs, data, start, identity, as_given)


def _entries(settings: Settings, objects: Objects) -> dict[str, OwnMethod | None]:
    """Returns each method and swept variant by its name in results, with any code of the user's."""
    entries: dict[str, OwnMethod | None] = {}
    for entry in settings.methods:
        own = None
        if entry in objects.methods:
            own = OwnMethod.of(objects.methods[entry])
            if entry in _RESERVED or settings.preset_name(entry) != OWN:
                raise UsageError(
                    f"the name {entry} is taken. Give the method another, as in "
                    "MyMethod().named('mine')."
                )
        elif names_a_file(entry):
            file, colon, rest = entry.rpartition(":")  # A folder's name may hold an @.
            name, variant = split_variant(rest)
            own = OwnMethod.of(file + colon + name)
            entry = join_variant(own.name, variant)
        if entry in entries:
            raise UsageError(f"two of the methods are named {entry}. Rename one.")
        entries |= dict.fromkeys(rows_of(settings, entry), own)
        limits.require_within(
            len(entries) * len(settings.seeds),
            limits.RUNS,
            "there are {} or more runs",
            "Use fewer seeds or variants.",
        )
    return entries


def _check_methods(settings: Settings, recipes: list[Recipe]) -> None:
    if not all(recipe.settings.epochs for recipe in recipes):
        raise UsageError("epochs must be at least 1, got 0. Only an update can have none.")
    if own := [recipe for recipe in recipes if recipe.digest]:
        known = set(defaults(settings.protocol).presets[OWN]).union(*(each.preset for each in own))
        if unread := settings.presets[OWN].keys() - known:
            raise unknown("field of presets.own", min(unread), known)
