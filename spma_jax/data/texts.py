"""Turns texts into the rows of token ids that a model stores, digests and encodes."""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import tokenizers

from spma_jax.settings.run import TextSettings
from spma_jax.system.errors import UsageError, brief

logger = logging.getLogger(__name__)

# Takes texts and a name for each, and gives their stored inputs.
Tokenize = Callable[[Sequence[str], Sequence[str]], np.ndarray]

_TEXTS_AT_ONCE = 4096
_UNKNOWN_WORDS = ("[UNK]", "<unk>")


@dataclass(frozen=True)
class Tokenizer:
    content: bytes  # of a tokenizer.json
    settings: TextSettings

    def __call__(self, texts: Sequence[str], names: Sequence[str]) -> np.ndarray:
        """Returns (n, max_tokens) ids, padded with zeros. A longer text keeps its beginning."""
        require_usable(texts, names)
        parsed, prefix = _parsed(self.content, self.settings.max_tokens), self.settings.prefix or ""
        ids = np.zeros((len(texts), self.settings.max_tokens), np.int32)
        unknown = {parsed.token_to_id(word) for word in _UNKNOWN_WORDS}
        added, cut, unread = len(parsed.encode(prefix).ids), [], []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            batch = [prefix + text.strip() for text in texts[start : start + _TEXTS_AT_ONCE]]
            for row, encoding in enumerate(parsed.encode_batch_fast(batch), start):
                ids[row, : len(encoding)] = own = encoding.ids
                if encoding.overflowing:
                    cut.append(row)
                if 2 * sum(map(unknown.__contains__, own)) >= len(own) - added:
                    unread.append(row)
        if cut:
            logger.warning(
                f"the encoder reads only the first {ids.shape[1]} tokens of {len(cut):,} longer "
                f"text(s), such as {names[cut[0]]}"
            )
        if unread:
            logger.warning(
                f"the encoder does not know half or more of the words in {len(unread):,} text(s), "
                f"such as {names[unread[0]]}: {brief(texts[unread[0]])}. For other languages, use "
                "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2 as the backbone."
            )
        return ids

    def as_json(self) -> str:
        """Returns a tokenizer.json that cuts texts as this does, and pads a batch with zeros."""
        parsed = _parsed.__wrapped__(self.content, self.settings.max_tokens)
        parsed.enable_padding(pad_id=0, pad_token=parsed.id_to_token(0))
        return str(parsed.to_str())


def require_usable(texts: Sequence[object], names: Sequence[str]) -> None:
    for text, name in zip(texts, names, strict=True):
        if problem := unusable(text):
            raise UsageError(f"{name} {problem}")


def unusable(text: object) -> str:
    """Returns what is wrong with a text, to follow its name in a message, or else nothing."""
    if not isinstance(text, str):
        return f"must be a text, but is {brief(text)}"
    if not text.strip():
        return "is an empty text. Leave it out."
    try:
        text.encode()
    except UnicodeEncodeError:
        return f"holds half of a character, and so is not Unicode text: {brief(text)}"
    return ""


@functools.lru_cache(2)
def _parsed(content: bytes, max_tokens: int) -> tokenizers.Tokenizer:
    parsed = tokenizers.Tokenizer.from_buffer(content)
    parsed.no_padding()
    parsed.enable_truncation(max_tokens)
    return parsed
