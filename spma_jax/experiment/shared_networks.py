"""Lets the methods that train alike, and differ only in how they classify, train once."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from spma_jax.method import Network
from spma_jax.model.learning.learner import Trained
from spma_jax.model.learning.state import State
from spma_jax.model.recipes.recipe import Recipe
from spma_jax.settings.fields import Role
from spma_jax.storage import checkpoints
from spma_jax.system import files, hosts
from spma_jax.system.trees import named_arrays
from spma_jax.training.loop import Snapshot


class SharedNetworks(NamedTuple):
    seed: int
    key: str  # equal for methods that train every task alike; empty for one that trains alone
    follows: bool  # An earlier method of this launch trains the same networks.
    leads: bool  # A later one needs them.

    @classmethod
    def among(cls, launched: Sequence[Recipe], seed: int) -> Iterator["SharedNetworks"]:
        """Yields each method's part in the sharing."""
        keys = [
            key and key + recipe.digest + recipe.folder_suffix(Role.NONE)
            for recipe, key in ((recipe, recipe.method.training_key) for recipe in launched)
        ]
        for index, key in enumerate(keys):
            yield cls(
                seed, key, bool(key) and key in keys[:index], bool(key) and key in keys[index + 1 :]
            )

    def load(self, workdir: Path, index: int, before: State, task_folder: str) -> Trained | None:
        """Returns what another method has trained, if any has, and copies its logs."""
        if not (
            self.key and (saved := checkpoints.latest_intact(self._place(workdir, index, before)))
        ):
            return None
        source, target = (workdir / "logs" / each for each in (saved.notes["phase"], task_folder))

        def copy_logs() -> None:
            if source != target and source.exists():
                files.copy(source, target)

        hosts.from_leader(copy_logs)
        return Trained(saved.as_tree(_weights(before.network)), saved.seconds)

    def save(
        self, workdir: Path, index: int, before: State, task_folder: str, trained: Trained
    ) -> None:
        if self.leads:
            place, notes = self._place(workdir, index, before), {"phase": task_folder}
            checkpoints.save(place, 0, _weights(trained.snapshot), trained.seconds, notes)

    def _place(self, workdir: Path, index: int, before: State) -> Path:
        """Returns a folder that depends on the starting weights, which differ between GPU runs."""
        digest = hosts.from_leader(
            lambda: checkpoints.checksum(named_arrays(_weights(before.network)), self.key)
        )
        return folder(workdir, self.seed) / f"task{index + 1}-{digest[:16]}"


def folder(workdir: Path, seed: int) -> Path:
    return workdir / "checkpoints" / f"seed{seed}" / "shared-networks"


def _weights(holder: Network | Snapshot) -> Snapshot:
    return Snapshot(holder.params, holder.batch_stats, None)
