"""Lets the methods that train alike, and differ only in how they classify, train once."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from spma_jax.experiment.plan import MethodPlan
from spma_jax.storage import checkpoints
from spma_jax.system import files, hosts
from spma_jax.training.loop import Trained, Trainer
from spma_jax.training.procedure import Learner


class SharedNetworks(NamedTuple):
    seed: int
    key: str  # equal for methods that train every task alike; empty for one that trains alone
    follows: bool  # An earlier method of this launch trains the same networks.
    leads: bool  # A later one needs them.

    @classmethod
    def among(cls, launched: Sequence[MethodPlan], seed: int) -> Iterator["SharedNetworks"]:
        """Yields each method's part in the sharing."""

        def key_of(plan: MethodPlan) -> str:
            own = plan.method._training_key if plan.method else ""
            return own and own + plan.folder_suffix(("transport.", "classifier."))

        keys = list(map(key_of, launched))
        for index, key in enumerate(keys):
            others = [keys[:index], keys[index + 1 :]] if key else [[], []]
            yield cls(seed, key, *(key in side for side in others))

    def folder(self, trainer: Trainer) -> Path:
        return trainer.checkpoint_folder(f"seed{self.seed}/shared-networks")

    def place(self, trainer: Trainer, index: int, before: Learner) -> Path:
        """Named by the weights before the task too: on a GPU, equal settings give other ones."""

        def name() -> str:
            digest = hashlib.sha256(self.key.encode())
            for array in checkpoints.named_arrays(before.variables).values():
                digest.update(array.tobytes())
            return f"task{index + 1}-{digest.hexdigest()[:16]}"

        return self.folder(trainer) / hosts.from_leader(name)

    def load(self, trainer: Trainer, place: Path, phase: str, like: Learner) -> Trained | None:
        """What another method has trained, if any has. `phase` gets a copy of its logs."""
        if (saved := checkpoints.latest_intact(place)) is None:
            return None
        source, target = map(trainer.log_folder, (saved.notes["phase"], phase))

        def copy_logs() -> None:
            if source != target and source.exists():
                files.copy(source, target)

        hosts.from_leader(copy_logs)
        return Trained(saved.as_tree(like), saved.seconds)

    def save(self, trainer: Trainer, place: Path, phase: str, trained: Trained) -> None:
        if self.leads:
            with trainer.interrupts.deferred():
                network = trained.learner.replace(memory=None)
                checkpoints.save(place, 0, network, trained.seconds, {"phase": phase})
