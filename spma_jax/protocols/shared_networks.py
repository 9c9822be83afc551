"""Lets the methods that train by LwF, and differ only in how they classify, train once."""

import hashlib
import shutil
from dataclasses import dataclass
from pathlib import Path

from spma_jax.training import checkpoints, hosts
from spma_jax.training.loop import Trained, Trainer
from spma_jax.training.procedure import Learner


def folder(trainer: Trainer, seed: int) -> Path:
    return trainer.checkpoint_folder(f"seed{seed}/shared-networks")


@dataclass(frozen=True)
class SharedNetwork:
    """The place of one task's trained network and head."""

    path: Path

    @classmethod
    def of(cls, root: Path, training: str, index: int, before: Learner) -> "SharedNetwork":
        """Named by the weights before the task too: on a GPU, equal settings give other ones."""

        def name() -> str:
            digest = hashlib.sha256(training.encode())
            for array in checkpoints.named_arrays(before.variables).values():
                digest.update(array.tobytes())
            return f"task{index + 1}-{digest.hexdigest()[:16]}"

        return cls(root / hosts.from_leader(name))

    def load(self, trainer: Trainer, phase: str, like: Learner) -> Trained | None:
        """What another method has trained, if any has. `phase` gets a copy of its logs."""
        if (saved := checkpoints.latest(self.path)) is None:
            return None
        source, target = map(trainer.log_folder, (saved.notes["phase"], phase))

        def copy_logs() -> None:
            if source != target and source.exists():
                shutil.copytree(source, target, dirs_exist_ok=True)

        hosts.from_leader(copy_logs)
        return Trained(saved.as_tree(like), saved.seconds)

    def save(self, phase: str, trained: Trained) -> None:
        network = trained.learner.replace(memory=None)
        checkpoints.save(self.path, 0, network, trained.seconds, {"phase": phase})
