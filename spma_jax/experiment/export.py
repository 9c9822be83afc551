"""Makes a model file of one finished run in a workdir."""

import contextlib
import copy
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from spma_jax.data.learned import Learned
from spma_jax.experiment.pool import pool
from spma_jax.protocols import PROTOCOLS
from spma_jax.settings.fields import freeze, nested
from spma_jax.settings.identity import PATH_FIELDS, config_values, content_key
from spma_jax.settings.run import Settings, is_own, preset_field, split_variant
from spma_jax.storage import checkpoints
from spma_jax.storage.format1 import stored_settings
from spma_jax.storage.model_file import ModelFile
from spma_jax.storage.workdir import Workdir
from spma_jax.system.environment import versions
from spma_jax.system.errors import DamagedError, UsageError, unknown

_TRAIN_AGAIN = "Train it again in a new workdir."


def export(
    workdir: str | os.PathLike[str], method: str | None, seed: int | None, task: int | None = None
) -> ModelFile:
    """Returns the model of a method and seed. Either may be None if the workdir has only one."""
    pooled = pool([workdir])
    protocol, runs = pooled.config["protocol"], pooled.methods
    # A user's own method may be named with its folder, as it was for training.
    method = _chosen("method", method and Path(method).name, list(runs))
    if protocol == "shift":
        runs["teacher"] = pooled.runs
    if method not in runs:
        raise unknown("finished method", method, runs)
    seeds = sorted({run["seed"] for run in runs[method]})
    if (seed := _chosen("seed", seed, seeds)) not in seeds:
        raise UsageError(f"{method} has finished the seeds {seeds}, not {seed}")

    # Among a seed's cluster jobs, some may have trained only a variant's teacher.
    for run in (run for run in runs[method] if run["seed"] == seed):
        source = PROTOCOLS[protocol].model_folder(run["workdir"], seed, method)
        if task is not None and task != (last := _last_task(run, protocol, method)):
            source = checkpoints.task_folder(source, task)
            if not 1 <= task < last or not source.exists():
                advice = "The run needs --config.keep_tasks=True." * (1 <= task < last)
                raise UsageError(
                    f"no model of task {task} was kept; the last is {last}. {advice}".strip()
                )
        with _rebuildable():
            saved = checkpoints.latest(source)
        # Beside the last task's model lies the one before it, which must not pass for it.
        if saved and saved.step in (0, len(run["accuracy_matrix"])):
            break
    else:
        is_cleared = run.get("cleared") or not (run["workdir"] / "checkpoints").exists()
        advice = _TRAIN_AGAIN if is_cleared else checkpoints.REBUILD
        if method == "teacher" and not source.exists():
            advice = "Only the config's own teacher is kept."
        raise UsageError(f"{source} holds no network. {advice}")
    if not all(np.isfinite(array).all() for array in saved.arrays.values()):
        raise UsageError(f"{source} holds weights that are not finite. {_TRAIN_AGAIN}")
    record = Workdir(run["workdir"]).record()
    names = record["data"]["class_names"]
    order = run.get("class_order", range(len(names)))[: saved.notes.get("classes")]
    notes: dict[str, Any] = {
        "updates": 0,
        "added_in_update": [0] * len(order),
        "versions": versions(),
    }
    notes["calibration"] = saved.notes.get("calibration")
    if counts := record["data"].get("image_counts"):
        added = record["data"].get("added_counts", [])[: 0 if method == "teacher" else task]
        notes["image_counts"] = np.sum([counts, *added], 0)[list(order)].tolist()
    if learned := Learned.from_arrays(saved.arrays):
        notes["image_counts"] = np.bincount(learned.labels, minlength=len(order)).tolist()
    if "probe" in record["data"]:
        notes["probe"] = record["data"]["probe"]
    # An exported teacher is updated with SPMA-OG by default.
    settings = _settings(record, "spma_og" if method == "teacher" else method, seed)
    with _rebuildable():
        has_frozen = settings.model.has_frozen_weights
        frozen = checkpoints.frozen_arrays(run["workdir"]) if has_frozen else {}
    model = ModelFile(
        settings,
        tuple(names[index] for index in order),
        tuple(record["data"]["input_shape"]),
        record["identity"]["shared"].get(content_key("model.factory"), ""),
        saved.arrays | frozen,
        record["identity"].get(method, {}).get(content_key(method), ""),
        notes=notes,
    ).with_applied_scale()
    # A shift keeps anchors to measure every method by, whether it replays them or not.
    preset = getattr(settings.presets, preset_field(model.method))
    is_needed = is_own(model.method) or preset._needs_examples(settings)
    return model if is_needed else model.without_examples()


@contextlib.contextmanager
def _rebuildable() -> Iterator[None]:
    try:
        yield
    except DamagedError as error:
        raise DamagedError(f"{error}. {checkpoints.REBUILD}") from error


def _last_task(run: dict[str, Any], protocol: str, method: str) -> int:
    """A shift's accuracy matrix starts with the teacher."""
    return 0 if method == "teacher" else len(run["accuracy_matrix"]) - (protocol == "shift")


def _chosen(flag: str, given: Any, finished: list[Any]) -> Any:
    if given is None and len(finished) > 1:
        raise UsageError(f"choose a --{flag} from {', '.join(map(str, finished))}")
    return finished[0] if given is None else given


def _settings(record: dict[str, Any], method: str, seed: int) -> Settings:
    """The settings to store in the model, with any variant's changes applied."""
    alone = {"methods": [split_variant(method)[0]], "seeds": [seed], "sweep": {}}
    config = copy.deepcopy(record["config"]) | alone
    # Models get shared, so they must not reveal their owner's paths.
    for section, field in (path.split(".") for path in PATH_FIELDS):
        if isinstance(value := config[section].get(field), str):
            config[section][field] = Path(value).name
        elif value:
            config[section][field] = [Path(item).name for item in value]
    # The last launch may have had other values for a method that it did not run.
    values = nested(config_values(record["identity"], method))
    return freeze(stored_settings(config), values)
