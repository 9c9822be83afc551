"""Merges the spellings of one label, and refuses labels that may be one, none or several."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from decimal import Decimal

import numpy as np

from spma_jax.system.errors import UsageError, brief

_INVISIBLE = re.compile("[\u200b\u2060\ufeff]")
# Forms that only draw a character differently. Superscripts and the like have their own meaning.
_DRAWN_FORMS = ("<wide>", "<narrow>", "<compat>", "<isolated>", "<initial>", "<medial>", "<final>")
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]*)?")
_MISSING = ("nan", "NaN", "<NA>", "#N/A")  # as NumPy, pandas and spreadsheets write an empty cell
_LIST = re.compile(r"""(\{.*)?[\[(]\s*(["'].*["']|[0-9]+)\s*,\s*["'0-9].*[\])]\}?""")
_LET_THROUGH = "--config.data.labels=distinct"


def cleaned(splits: Sequence[np.ndarray], mode: str, origin: object) -> list[np.ndarray]:
    """Returns each split's labels with one spelling for each class, under `data.labels=mode`.

    Labels that are all numbers, and any under "verbatim", come back as they are.
    """
    if mode == "verbatim" or all(labels.dtype.kind != "U" for labels in splits):
        return list(splits)
    found = [np.unique(labels.astype(str), return_inverse=True) for labels in splits]
    tidy = {name: _tidy(name) for names, _ in found for name in names.tolist()}
    if "" in tidy.values():
        raise UsageError(f"{origin} has an empty label. Label those examples, or leave them out.")
    spellings = _by_plain_form(tidy.values())
    if mode == "checked":
        _check(list(spellings.values()), (), origin)
    merged = {name: spellings[_plain(own)] for name, own in tidy.items()}
    return [np.array([merged[name] for name in names], str)[inverse] for names, inverse in found]


def matched(
    names: Sequence[str], known: Sequence[str], mode: str, origin: object
) -> tuple[str, ...]:
    """Returns a source's class names, with the spelling of `known` for those that it has.

    A new name that may be a known one, such as Cat beside cat, is refused if `mode` is "checked".
    """
    if mode == "verbatim":
        return tuple(names)
    exact, spellings = set(known), _by_plain_form(known)
    names = [name if name in exact else spellings.get(_plain(name), name) for name in names]
    if mode == "checked":
        _check([name for name in names if name not in exact], known, origin)
    return tuple(names)


def _tidy(name: str) -> str:
    """Returns the name in NFC, with single plain spaces and none at its ends."""
    return unicodedata.normalize("NFC", " ".join(_INVISIBLE.sub("", name).split()))


def _plain(name: str) -> str:
    """Returns the name with its spaces and Unicode forms normalised."""
    characters = (
        unicodedata.normalize("NFKC", character)
        if unicodedata.decomposition(character).startswith(_DRAWN_FORMS)
        else character
        for character in name
    )
    return _tidy("".join(characters))


def _by_plain_form(names: Iterable[str]) -> dict[str, str]:
    """Chooses one spelling for each plain form: that form itself, if it is among the names."""
    spellings: dict[str, str] = {}
    for name in sorted(names):
        form = _plain(name)
        if form == name or form not in spellings:
            spellings[form] = name
    return spellings


def _loose(name: str) -> str | Decimal:
    """Returns a key that also ignores letter case, spaces and how a number is written."""
    form = _plain(name)
    if _NUMBER.fullmatch(form):
        return Decimal(form.replace(",", "."))
    return form.casefold().replace(" ", "")


def _check(new: Sequence[str], known: Sequence[str], origin: object) -> None:
    """Refuses a new name that marks a missing label, lists several, or respells another name."""
    every, seen = {*known, *new}, {_loose(name): name for name in known}
    for name in new:
        if name in _MISSING:
            raise UsageError(
                f"{origin} has the label {name!r}, which marks an empty one. Label those examples, "
                f"or leave them out. If it is a class, give {_LET_THROUGH}."
            )
        if _holds_several(name, every):
            raise UsageError(
                f"{origin} has {brief(name)}, which looks like several labels, but an example can "
                f"have only one class. If it is a class of its own, give {_LET_THROUGH}."
            )
        other = seen.setdefault(_loose(name), name)
        if other != name:
            raise UsageError(
                f"{origin} has the label {brief(name)}, beside the class {brief(other)}. Spell "
                f"them alike, or if they are two classes, give {_LET_THROUGH}."
            )


def _holds_several(name: str, classes: Collection[str]) -> bool:
    """Returns True for a list, or for other classes' names joined together."""
    items = re.split(r" ?[,;|] ?", name)
    words = re.split(r" ?[+&/] ?| ", name)
    return (
        bool(_LIST.fullmatch(name))
        or (len(items) > 1 and any(item in classes for item in items))
        or (len(set(words)) > 1 and all(word in classes for word in words))
    )
