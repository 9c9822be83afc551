"""What a baseline has beyond a `Method`: a preset, and a say in how its network is trained."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from spma_jax.methods.interface import Method
from spma_jax.models.embedding import Head


class Recipe(NamedTuple):
    head: Head = Head()
    rotates_first_task: bool = False
    rotates_later_tasks: bool = False
    frozen_backbone: bool = False  # after the first task
    frozen_norms: bool = False  # likewise: BatchNorm's statistics, scales and offsets
    revisits_old_tasks: bool = False  # trains on all images so far, as on a first task
    # A method with the same `loss`, which reads no memory. Methods with an equal one train once.
    trains_as: Method | None = None


@dataclass(frozen=True)
class Baseline(Method):
    """As it stands, it is `finetune`."""

    preset: Any

    @property
    def recipe(self) -> Recipe:
        return Recipe()
