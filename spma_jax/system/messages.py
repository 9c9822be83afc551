"""The library only logs. The command line shows those messages, and with them progress bars."""

import contextlib
import contextvars
import logging
import re
import sys
from collections.abc import Iterator

from tqdm import tqdm

_LIBRARY = logging.getLogger("spma_jax")
_wants_bars = contextvars.ContextVar("wants_bars", default=False)
# What a terminal obeys, what turns the direction of writing, and a file name's invalid bytes.
_NOT_TEXT = re.compile(
    r"(?!\r$)[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]", re.MULTILINE
)


def as_text(text: str) -> str:
    """Spells out the control codes, but for line ends and tabs, so that no terminal obeys them."""
    return _NOT_TEXT.sub(lambda found: ascii(found[0])[1:-1], text)


class _AboveTheBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + as_text(record.getMessage()), file=sys.stderr)


@contextlib.contextmanager
def shown() -> Iterator[None]:
    """Writes the library's messages to standard error."""
    handler, level = _AboveTheBars(), _LIBRARY.level
    _LIBRARY.addHandler(handler)
    _LIBRARY.setLevel(logging.INFO)
    _LIBRARY.propagate = False  # absl gives the root logger a handler, which would repeat them.
    try:
        yield
    finally:
        _LIBRARY.removeHandler(handler)
        _LIBRARY.setLevel(level)
        _LIBRARY.propagate = True


@contextlib.contextmanager
def with_bars() -> Iterator[None]:
    """Lets progress bars show in a terminal or a notebook, without the messages."""
    token = _wants_bars.set(True)
    try:
        yield
    finally:
        _wants_bars.reset(token)


def progress_bar(*arguments: object, hidden: bool = False, **options: object) -> tqdm:
    """Returns a tqdm bar, which is drawn only inside `shown` or `with_bars`, and to no file."""
    is_shown = any(isinstance(handler, _AboveTheBars) for handler in _LIBRARY.handlers)
    is_watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    disable = hidden or not (is_watched and (is_shown or _wants_bars.get()))
    return tqdm(*arguments, leave=False, disable=disable, **options)
