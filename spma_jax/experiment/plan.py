"""Resolves a config, once and before any work, into the plan that all later code only reads."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import jax
import numpy as np

from spma_jax.data.row_scale import with_row_scale
from spma_jax.experiment.config.sweeps import report_idle_axes, rows_of, share_of_job
from spma_jax.method import Method
from spma_jax.model.defaults import joined, registry
from spma_jax.networks.backbones import viewed_shape
from spma_jax.networks.factory import factory_digest, users_backbone
from spma_jax.networks.pretrained import load_pretrained
from spma_jax.networks.pretrained.checkpoint import digest_of
from spma_jax.own_method import OwnMethod, load_own_methods, with_settings
from spma_jax.settings.fields import checked, field_types, flatten, freeze, nested
from spma_jax.settings.identity import Identity, content_key, method_identity, shared_identity
from spma_jax.settings.run import OWN, Settings, changes_for, preset_field, split_variant
from spma_jax.system import limits
from spma_jax.system.errors import UsageError, unknown
from spma_jax.training.devices import fastest_safe_precision
from spma_jax.training.extraction import Extractor

_LONGEST_NAME = 200  # bytes, which leaves room for the endings of its folders


@dataclass(frozen=True)
class MethodPlan:
    """One entry of `methods`, with any variant applied."""

    name: str
    settings: Any  # the protocol's, as this method runs with them
    preset: Any  # the `MethodSettings` that only this method has
    changes: Mapping[str, Any]  # the protocol's fields that its variant or its own demands change
    method: Method | None  # None for the papers' own methods, which the preset defines
    digest: str  # of the file of a user's own method
    asked: frozenset[str] = frozenset()  # the protocol's fields that the user has set for it

    def folder_suffix(self, unread: tuple[str, ...]) -> str:
        """Ends the name of a shared phase, if the variant changes a field that the phase reads."""
        changes = [change for change in self.changes.items() if not change[0].startswith(unread)]
        return f"-{hashlib.sha256(repr(changes).encode()).hexdigest()[:8]}" if changes else ""

    def as_settings(self) -> Settings:
        """Settings in which the method's plain name means this variant of it."""
        field = preset_field(self.name)
        preset = asdict(self.preset) if field == OWN else self.preset
        presets = replace(self.settings.presets, **{field: preset})
        return replace(self.settings, methods=split_variant(self.name)[:1], presets=presets)


@dataclass(frozen=True)
class Plan:
    settings: Any
    methods: Mapping[str, MethodPlan]  # by the names that results give them
    runs: Mapping[int, list[str]]  # the methods that this job trains for each seed
    data: Any  # as the protocol reads it, with `class_names` and `input_shape`
    pretrained: Any  # the backbone's variables, or None
    identity: Identity
    frozen: Any = None  # the backbone's variables, if any method freezes it
    extractor: Extractor | None = None  # for the methods whose settings store features

    def stored_shape(self, method: MethodPlan) -> tuple[int, ...]:
        """Of the inputs that the method learns from."""
        if self.extractor and method.settings.stores_features:
            return self.extractor.row_shape
        return self.data.input_shape

    def starting_weights(self, method: MethodPlan) -> Any:
        """The variables of the backbone that the method trains with, or None for fresh ones."""
        if method.settings.stores_features:
            return None
        return self.frozen if method.settings.model.has_frozen_weights else self.pretrained


def make_plan(
    given: Settings,
    read_data: Callable[[Any], tuple[Any, dict[str, str]]],
    stored: dict[str, Any] | None,
) -> Plan:
    """Here the sweep, the backbone's demands, the data and the precision meet.

    `stored` are the shared settings of the workdir, unless it is new.
    """
    report_idle_axes(given := given.resolved())
    entries, files = load_own_methods(given.methods)
    own: dict[str, OwnMethod | None] = {}
    for entry in entries:
        own |= dict.fromkeys(rows_of(given, entry), files.get(entry))
        limits.require_within(len(own) * len(given.seeds), limits.RUNS, "there are {} or more runs")
    model, data, weights, digests = given.model, given.data, None, {}
    if model.factory and model.pretrained:
        raise UsageError("set only one of model.factory and model.pretrained")
    if model.factory:
        digests["model.factory"] = factory_digest(model.factory)
    if model.pretrained:
        known_as = (stored or {}).get(content_key("model.pretrained"), "")
        model, data, weights, digests["model.pretrained"] = load_pretrained(model, data, known_as)

    # Data can take minutes to read, so mistakes in the methods come first.
    draft = replace(given, methods=tuple(own), model=model, data=data)
    known = field_types(registry(given.protocol).OWN_PRESET)
    stores_features = False
    for name, file in own.items():
        method = plan_method(draft, name, file)
        stores_features |= method.settings.stores_features
        known = known | field_types(method.preset) if file else known
        if not method.settings.epochs:
            raise UsageError("epochs must be at least 1, got 0. Only an update can have none.")
    if files and (strangers := given.presets.own.keys() - known.keys()):
        raise unknown("field of presets.own", min(strangers), known)
    runs = share_of_job(draft)
    loaded, data_digests = read_data(draft)

    precision = given.precision
    if model.backbone == "mlp" or model.factory or len(loaded.input_shape) == 1:
        precision = "float32"  # None of our convolutions runs.
    elif precision == "auto":  # A resumed run keeps its precision, whatever the hardware.
        # A head is fitted to the features' very values, which every device and runtime must give.
        usual = "float32" if stores_features else fastest_safe_precision()
        precision = (stored or {}).get("precision") or usual
    if not model.factory:  # A user's backbone gets the rows that it was made for.
        data = with_row_scale(data, loaded.first_inputs, stored)
    if not data.pixel_range:  # So that the model reads later files on the same scale.
        found = loaded.float_range if stored is None else stored.get("data.pixel_range")
        data = replace(data, pixel_range=loaded.float_range if found else ())
    settings = replace(draft, precision=precision, data=data)
    methods = {name: plan_method(settings, name, file) for name, file in own.items()}
    shape, each = loaded.input_shape, [method.settings for method in methods.values()]
    frozen = weights
    if model.factory:
        backbone, weights = users_backbone(model, viewed := viewed_shape(data, shape))
        digests |= {} if weights is None else {"model.pretrained": digest_of(weights)}
        frozen = weights
    if not any(own.model.has_frozen_weights for own in each):
        frozen = None
    elif frozen is None:  # One draw serves every seed, since the workdir stores one copy.
        frozen = dict(backbone.init(jax.random.key(0), np.zeros((1, *viewed), np.float32)))
    storing = next((own for own in each if own.stores_features), None)
    identity = identity_of(settings, methods, data_digests | digests)
    extractor = Extractor(storing, shape, frozen) if storing else None
    return Plan(settings, methods, runs, loaded, weights, identity, frozen, extractor)


def plan_method(
    settings: Settings, name: str, own: OwnMethod | None = None, asked: Iterable[str] = ()
) -> MethodPlan:
    """Resolves METHOD, then any @VARIANT or @FIELD=VALUE. `own` is the code of a user's method.

    The method's demands replace the config's values, but not its variant's or those `asked` for.
    """
    base, methods = split_variant(name)[0], registry(settings.protocol).METHODS
    # The name becomes a folder's, and Orbax reads its path as a pattern.
    if set(name) & set("[\\/"):
        raise UsageError(f"the method {name} must hold no [, / or backslash")
    if len(name.encode()) > _LONGEST_NAME:
        raise UsageError(f"{name} is too long for a folder. Name it in sweep.variants.")
    if own is None and base not in methods:
        raise unknown("method", base, methods)
    preset = _own_preset(settings, own) if own else getattr(settings.presets, preset_field(name))
    before, changed, asked = flatten(settings), settings, {*asked}
    shared = {path: kind for path, (_, kind) in before.items() if not path.startswith("presets.")}
    for field, is_value, text in _changes(settings, name):
        if not is_value:
            if field not in (variants := preset._variants(settings.presets)):
                if variants:
                    raise unknown("variant", field, [*variants, *settings.sweep.variants])
                raise UsageError(f"{base} has no variant {field!r}. Define it in sweep.variants.")
            preset = variants[field]
            continue
        if field not in (types := shared | field_types(preset)):
            raise unknown(f"field of {base}", field, types)
        if not (is_own_field := field in field_types(preset)):
            settings.require_variable(field)
            asked.add(field)
        value = nested({field: checked(f"{field} in {name}", text, types[field], from_text=True)})
        preset = freeze(preset, value) if is_own_field else preset
        changed = changed if is_own_field else freeze(changed, value)
    demands, values = preset._demands(changed), flatten(changed)
    for field in sorted(asked & demands.keys()):
        if values[field][0] != demands[field]:
            raise UsageError(
                f"{base} sets {field}={demands[field]} itself, so it cannot be changed"
            )
    changed = freeze(changed, nested(demands))
    changes = {path: now for path, (now, _) in flatten(changed).items() if now != before[path][0]}
    if own:
        return MethodPlan(
            name, changed, preset, changes, own.with_settings(preset), own.digest, frozenset(asked)
        )
    method = with_settings(methods[base], preset) if isinstance(methods[base], type) else None
    return MethodPlan(name, changed, preset, changes, method, "", frozenset(asked))


def identity_of(
    settings: Settings, methods: Mapping[str, MethodPlan], digests: Mapping[str, str]
) -> Identity:
    """All that alters the results. `digests` stand for files, by the fields that name them."""
    contents = {content_key(field): digest for field, digest in digests.items()}
    identity = {"shared": shared_identity(settings) | contents}
    for name, plan in methods.items():
        code = {content_key(name): plan.digest} if plan.digest else {}
        identity[name] = method_identity(name, asdict(plan.preset), plan.changes) | code
    return identity


def _changes(settings: Settings, name: str) -> Iterator[tuple[str, str, str]]:
    """Each change in a method's name, split at its "=". A sweep's variant gives its own changes."""
    method, *changes = name.split("@")
    for change in changes:
        values = settings.sweep.variants.get(change)
        for part in changes_for(method, values) if values else [change]:
            yield part.partition("=")


def _own_preset(settings: Settings, own: OwnMethod) -> Any:
    preset = joined(own.method, registry(settings.protocol).OWN_PRESET)
    values = {}
    for field, kind in field_types(preset).items():
        # A flag's value is still text, since its type could not be known until now.
        value = settings.presets.own.get(field, getattr(preset, field))
        values[field] = checked(f"presets.own.{field}", value, kind, from_text=type(value) is str)
    return replace(preset, **values)
