"""Lets the methods that train by LwF, and differ only in how they classify, train once."""

import hashlib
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

    def load(self, like: Learner) -> Trained | None:
        saved = checkpoints.latest(self.path)
        return Trained(saved.as_tree(like), saved.seconds) if saved else None

    def save(self, trained: Trained) -> None:
        checkpoints.save(self.path, 0, trained.learner.replace(memory=None), trained.seconds)
