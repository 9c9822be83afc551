"""What training, exporting and updating ask of each protocol."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from spma_jax.experiment.incremental import protocol as incremental
from spma_jax.experiment.shift import protocol as shift
from spma_jax.incremental.update import ClassUpdate
from spma_jax.shift.student import DomainUpdate
from spma_jax.training.inference import Predictor


class Protocol(NamedTuple):
    read_data: Callable[[Any], tuple[Any, dict[str, str]]]  # also gives each source's digest
    experiment: Callable[..., incremental.Experiment | shift.Experiment]
    model_folder: Callable[[Path, int, str], Path]  # of a workdir, a seed and a method
    predictor: Callable[..., Predictor]
    update: Callable[..., ClassUpdate | DomainUpdate]
    training: Callable[..., Any]  # all that a method's plan decides, as a value to compare


def _of(files: Any, update: Any) -> Protocol:
    return Protocol(
        files.read_data,
        files.Experiment,
        files.model_folder,
        files.predictor,
        update,
        files.training,
    )


PROTOCOLS = {"shift": _of(shift, DomainUpdate), "incremental": _of(incremental, ClassUpdate)}
