"""Turns nested config values into frozen dataclasses, checking each name, type and range."""

import dataclasses
import functools
import inspect
import math
import numbers
import os
import re
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple, TypeVar, dataclass_transform

from spma_jax.system import limits
from spma_jax.system.errors import UsageError, brief, unknown


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
@dataclasses.dataclass(frozen=True)
class Section:
    """A group of config fields. Each subclass becomes a frozen dataclass."""

    _holds_settings = True  # so that `training.programs` looks inside

    def __init_subclass__(cls) -> None:
        # A new default for an inherited field counts without its annotation too.
        inherited = {
            name: f.type for name, f in cls.__dataclass_fields__.items() if name in vars(cls)
        }
        cls.__annotations__ = inherited | inspect.get_annotations(cls)
        dataclasses.dataclass(frozen=True)(cls)


AnySection = TypeVar("AnySection", bound=Section)


class Rule(NamedTuple):
    """A condition on a field's value, attached to its type by `Annotated`."""

    holds: Callable[[Any], bool]
    wording: str


def one_of(*choices: str) -> Rule:
    return Rule(lambda value: value in choices, f"one of {', '.join(choices)}")


DISTINCT = Rule(
    lambda values: 0 < len(values) == len(set(values)), "one or more values with no repeats"
)
Count = Annotated[int, Rule(lambda value: value >= 1, "at least 1")]
CountOrZero = Annotated[int, Rule(lambda value: value >= 0, "at least 0")]
Positive = Annotated[float, Rule(lambda value: value > 0, "above 0")]
NonNegative = Annotated[float, Rule(lambda value: value >= 0, "at least 0")]
# A compiled step gets these as arguments. Its code asks `is_on(weight)`, and never `if weight`.
_TRACED = "traced"
Weight = Annotated[NonNegative, _TRACED]
Rate = Annotated[Positive, _TRACED]
NamedRates = Annotated[tuple[tuple[str, float], ...], _TRACED]
Fraction = Annotated[float, Rule(lambda value: 0 <= value < 1, "at least 0 and below 1")]
AT_MOST_EPOCHS = Rule(lambda value: value <= limits.EPOCHS, f"at most {limits.EPOCHS:,}")
Seed = Annotated[int, Rule(lambda value: 0 <= value < 2**31, "between 0 and 2147483647")]

# For each field type: the types that it accepts, and its name in messages.
_SCALARS: dict[type, tuple[Any, str]] = {
    bool: (bool, "True or False"),
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a finite number"),
    str: ((str, os.PathLike), "text"),
}


_type_hints: Callable[..., dict[str, Any]] = functools.lru_cache(256)(typing.get_type_hints)


def field_types(section: Section) -> dict[str, Any]:
    hints = _type_hints(type(section), include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(section)}


@functools.lru_cache(256)
def traced_fields(kind: type) -> frozenset[str]:
    hints = typing.get_type_hints(kind, include_extras=True)
    return frozenset(n for n, hint in hints.items() if _TRACED in getattr(hint, "__metadata__", ()))


def freeze(defaults: AnySection, values: Any, prefix: str = "") -> AnySection:
    """Returns the dataclass `defaults` with the nested mapping `values` laid over it."""
    if not isinstance(values, Mapping):
        raise UsageError(f"config field {prefix[:-1]!r} is a section, but was set to {values!r}")
    types = field_types(defaults)
    changes: dict[str, Any] = {}
    for name, value in values.items():
        if name not in types:
            raise unknown("config field", prefix + name, (prefix + known for known in types))
        if isinstance(default := getattr(defaults, name), Section):
            changes[name] = freeze(default, value, f"{prefix}{name}.")
        elif isinstance(default, dict):
            changes[name] = default | checked(prefix + name, value, types[name])
        else:
            changes[name] = checked(prefix + name, value, types[name])
    return dataclasses.replace(defaults, **changes)


def checked(path: str, value: Any, kind: Any, *, from_text: bool = False) -> Any:
    """Returns `value` as the type `kind`. With `from_text`, it is parsed from a flag."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        value = checked(path, value, arguments[0], from_text=from_text)
        for rule in arguments[1:]:
            if isinstance(rule, Rule) and not rule.holds(value):
                raise UsageError(f"{path} must be {rule.wording}, got {brief(value)}")
        return value
    if type(None) in arguments:  # X | None
        if value is None or (from_text and value.lower() == "none"):
            return None
        return checked(path, value, arguments[0], from_text=from_text)
    if origin is dict:
        if not isinstance(value, Mapping):
            raise UsageError(f"{path} must be a dict, got {value!r}")
        return dict(value)
    if origin is tuple:
        if from_text:
            items = re.sub(r"^\s*[(\[](.*)[)\]]\s*$", r"\1", value).split(",")
            value = [item.strip(" '\"") for item in items if item.strip()]
        if not isinstance(value, tuple | list):
            raise UsageError(f"{path} must be a tuple, got {value!r}")
        return tuple(checked(path, item, arguments[0], from_text=from_text) for item in value)
    if kind is Any:
        return value
    if kind not in _SCALARS:
        raise UsageError(f"{path} must be declared as bool, int, float, str or a tuple of one")
    if from_text:
        value = _parse(value, kind)
    accepted, wording = _SCALARS[kind]
    fits = isinstance(value, accepted) and isinstance(value, bool) == (kind is bool)
    if not fits or (kind is float and not math.isfinite(value)):
        raise UsageError(f"{path} must be {wording}, got {value!r}")
    return kind(value)


def _parse(text: str, kind: type) -> Any:
    """Parses a flag's text. Invalid text is returned unchanged, for the type check to report."""
    if kind is bool:
        return {"true": True, "false": False}.get(text.lower(), text)
    try:
        return kind(text)
    except ValueError:
        return text


def share_of(whole: int, share: float) -> int:
    """Returns `share` times `whole`, rounded down."""
    # Rounding first keeps 0.29 of 100 from being 28.
    return int(round(share * whole, 6))


def flatten(section: Any, prefix: str = "") -> dict[str, tuple[Any, Any]]:
    """Maps the dotted path of every field under a dataclass to its value and its type."""
    flat = {}
    for name, kind in field_types(section).items():
        value = getattr(section, name)
        if isinstance(value, Section):
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[prefix + name] = (value, kind)
    return flat


def leaves(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The values of a nested mapping, by their dotted paths."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        path = prefix + name
        flat |= leaves(value, f"{path}.") if isinstance(value, Mapping) else {path: value}
    return flat


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """Turns values by dotted paths back into a nested mapping."""
    root: dict[str, Any] = {}
    for path, value in values.items():
        *sections, name = path.split(".")
        functools.reduce(lambda at, key: at.setdefault(key, {}), sections, root)[name] = value
    return root
