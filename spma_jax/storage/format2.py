"""Renames the arrays of formats 1 and 2, where GATF and SPMA had layouts of their own."""

import re

import numpy as np

from spma_jax.system.trees import Arrays

_IN_A_PHASE = (
    (r"^learner\.", ""),
    (r"^memory\.(method|variables)\.", "memory."),
    (
        r"^((?:params|optimizer)\.(?:.*?\.)??)(distiller|residual)\.(?=(first|last)\.\w+$)",
        r"\1method.\2.",
    ),
)
_IN_A_SHIFT = (
    (r"^((?:memory\.)?params\.|optimizer\..*?\.)(backbone|latent)\.", r"\1network.\2."),
    (r"^memory\.(inputs|labels|domains)$", r"memory.replay.\1"),
)
_IN_A_GATF_MODEL = ((r"^memory\.", "memory.method."),)


def upgraded(arrays: Arrays) -> Arrays:
    """Returns the arrays of a checkpoint or a model under the names of format 3."""
    is_phase = any(name.startswith("learner.") for name in arrays)
    if is_phase:
        is_gatf = "learner.memory.anchor.matrix" in arrays
        arrays = _renamed(arrays, _IN_A_PHASE if is_gatf else _IN_A_PHASE[:2])
    if "params.latent.kernel" in arrays:
        arrays = _renamed(arrays, _IN_A_SHIFT)
        if not is_phase:
            for name in ("kernel", "bias"):  # The stored head has an axis for the turns.
                arrays[f"memory.head.{name}"] = arrays.pop(f"params.head.{name}")[..., None, :]
            arrays["memory.seen"] = np.ones(arrays["memory.head.bias"].size, bool)
        if (labels := arrays.get("memory.replay.labels")) is not None:
            arrays["memory.replay.count"] = np.array(len(labels), np.int32)
    elif "memory.counts" in arrays and not is_phase:
        arrays = _renamed(arrays, _IN_A_GATF_MODEL) | {"memory.seen": arrays["memory.counts"] > 0}
    return arrays


def _renamed(arrays: Arrays, rules: tuple[tuple[str, str], ...]) -> Arrays:
    for pattern, new in rules:
        arrays = {re.sub(pattern, new, name): array for name, array in arrays.items()}
    return arrays
