"""Reads a BERT, with the pooling, length and prefix that its sentence-transformers files state."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from spma_jax.networks.pretrained import checkpoint
from spma_jax.networks.pretrained.checkpoint import Checkpoint, HubConfig, Tensors
from spma_jax.networks.text_encoder import TOKENIZER, TextEncoder
from spma_jax.settings.fields import changed
from spma_jax.settings.run import ModelSettings, TextSettings
from spma_jax.system.errors import UsageError

FILES = (
    *("tokenizer.json", "modules.json", "sentence_bert_config.json", "1_Pooling/config.json"),
    *("config_sentence_transformers.json", "README.md"),
)
_NAMES = {
    "words": "embeddings.word_embeddings.weight",
    "positions": "embeddings.position_embeddings.weight",
    "segment": "embeddings.token_type_embeddings.weight",
    "norm": "embeddings.LayerNorm",
    "output": "attention.output.dense",
    "norm1": "attention.output.LayerNorm",
    "expand": "intermediate.dense",
    "contract": "output.dense",
    "norm2": "output.LayerNorm",
} | {name: f"attention.self.{name}" for name in ("query", "key", "value")}
_NOT_THE_ENCODER = ("pooler.", "cls.", "classifier.", "embeddings.position_ids")
_POOLINGS = {"mean_tokens": "mean", "mean": "mean", "cls_token": "token", "cls": "token"}
# E5 states its prefix only in its model card.
_STATED_PREFIX = re.compile(r'input text should start with "([^"]+)"')


def is_bert(config: HubConfig) -> bool:
    return config.get("model_type") == "bert"


def read(tensors: Tensors, config: HubConfig, folder: Path, given: TextSettings) -> Checkpoint:
    """Reads the encoder. The `given` length and prefix prevail, if they are set."""
    tensors = {_usual_name(name): tensor for name, tensor in tensors.items()}
    tensors = {n: tensor for n, tensor in tensors.items() if not n.startswith(_NOT_THE_ENCODER)}
    if config.get("position_embedding_type", "absolute") != "absolute":
        raise ValueError("its positions are not absolute")
    modules = [module["type"].rpartition(".")[2] for module in _json(folder, "modules.json")]
    if others := {*modules} - {"Transformer", "Pooling", "Normalize"}:
        raise ValueError(f"it has a {min(others)} module")
    stated, most = _json(folder, "sentence_bert_config.json"), len(tensors[_NAMES["positions"]])
    if given.max_tokens > most:
        raise UsageError(f"model.text.max_tokens is {given.max_tokens}, but can be {most} at most")
    content = _tokenizer(folder, stated.get("do_lower_case", False))
    text = replace(
        given,
        max_tokens=given.max_tokens or min(stated.get("max_seq_length") or most, most),
        prefix=_prefix(folder) if given.prefix is None else given.prefix,
        unit_length="Normalize" in modules,
        vocabulary=len(tensors[_NAMES["words"]]),
        tokenizer_bytes=len(content),
    )
    architecture = {
        "backbone": "bert",
        "width": tensors[_NAMES["words"]].shape[1],
        "depth": config["num_hidden_layers"],
        "heads": config["num_attention_heads"],
        "activation": checkpoint.ACTIVATIONS[config.get("hidden_act", "gelu")],
        "pooling": _pooling(_json(folder, "1_Pooling/config.json"), text),
        "norm_epsilon": config.get("layer_norm_eps", 1e-12),
    }
    tensors[_NAMES["positions"]] = tensors[_NAMES["positions"]][: text.max_tokens]
    tensors[_NAMES["segment"]] = tensors[_NAMES["segment"]][0]
    module = TextEncoder(changed(ModelSettings(text=text), architecture, "its config's "))
    variables = checkpoint.filled(module, (1,), tensors, _their_name, "params")
    variables[TOKENIZER] = {"json": np.frombuffer(content, np.uint8)}
    return Checkpoint(architecture | {"text": text}, variables, (), (), 0)


def _usual_name(name: str) -> str:
    return name.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias")


def _their_name(path: Sequence[str]) -> str:
    if path[0].startswith("block"):
        return f"encoder.layer.{path[0].removeprefix('block')}.{_their_name(path[1:])}"
    return _NAMES[path[0]] + ("" if len(path) == 1 else ".bias" if path[1] == "bias" else ".weight")


def _json(folder: Path, name: str) -> Any:
    return json.loads((folder / name).read_bytes()) if (folder / name).is_file() else {}


def _tokenizer(folder: Path, lowers_case: bool) -> bytes:
    try:
        parsed = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # The library raises no narrower kind.
        raise ValueError(f"its tokenizer.json cannot be read ({error})") from error
    if not lowers_case:
        return (folder / "tokenizer.json").read_bytes()
    steps = [tokenizers.normalizers.Lowercase(), *filter(None, [parsed.normalizer])]
    parsed.normalizer = tokenizers.normalizers.Sequence(steps)
    return str(parsed.to_str()).encode()


def _prefix(folder: Path) -> str:
    stated, card = _json(folder, "config_sentence_transformers.json"), folder / "README.md"
    if name := stated.get("default_prompt_name"):
        return str(stated["prompts"][name])
    found = _STATED_PREFIX.search(card.read_text("utf-8", "replace") if card.is_file() else "")
    return found[1] if found else ""


def _pooling(stated: HubConfig, text: TextSettings) -> str:
    flags = (name for name, is_set in stated.items() if is_set and name.startswith("pooling_mode_"))
    modes = [name.removeprefix("pooling_mode_") for name in flags]
    modes = modes or [stated.get("pooling_mode", "mean")]
    if len(modes) > 1 or modes[0] not in _POOLINGS:
        raise ValueError(f"it pools by {modes}")
    if text.prefix and not stated.get("include_prompt", True):
        raise ValueError("it leaves its prefix out of the pooling")
    return _POOLINGS[modes[0]]
