"""The ways in which a run ends early. The command line prints each as one message."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """A mistake in the command, the config, the data or the workdir."""


class DamagedError(UsageError):
    """A stored file that is not as it was written."""


class DivergedError(FloatingPointError):
    """Training produced a NaN or an infinity, or a classifier with only one answer."""


class Interrupted(KeyboardInterrupt):
    """SIGTERM or Ctrl-C stopped the run, which can be resumed."""


def unknown(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """Returns the error for a mistyped name, with the nearest valid one or else all of them."""
    known = sorted(known)
    nearest = difflib.get_close_matches(name, known, n=1)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(known)}."
    return UsageError(f"unknown {kind} {name!r}. {hint}")


def brief(value: object) -> str:
    """Returns a value's repr, cut short if it is too long for a message."""
    text = repr(value)
    return text if len(text) <= 200 else f"{text[:100]}..."
