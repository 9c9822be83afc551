"""Dark experience replay, DER++ (Buzzega et al., 2020): stored examples keep their logits."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from spma_jax.incremental.methods.rehearsal import RehearsalSettings
from spma_jax.incremental.task_training import TaskTraining
from spma_jax.method import Batch, Method
from spma_jax.settings.fields import Weight


class DerPlusPlus(Method):
    class Settings(RehearsalSettings):
        learning_rate = 0.03
        weight_decay = 0.0
        epoch_share = 0.25
        batch_share = 0.125
        milestones = (0.7, 0.9)
        replay_batch_size = 64
        logit_matching: Weight = 0.3  # The weight of the stored logits' error, on half of those.
        replayed: Weight = 0.5  # The weight of the other half's cross-entropy.

        stores_logits = True

        def for_later_tasks(self, training: TaskTraining) -> TaskTraining:
            plain = replace(training.optimizer_settings, momentum=0.0)
            return super().for_later_tasks(replace(training, optimizer_settings=plain))

    def loss(self, batch: Batch) -> dict[str, jax.Array]:
        replay = batch.replay
        assert replay is not None
        is_first = jnp.arange(len(replay.mask)) < len(replay.mask) // 2
        first, second = (replace(replay, mask=replay.mask & h) for h in (is_first, ~is_first))
        is_stored = replay._stored_logits != 0
        errors = jnp.square(replay.logits - replay._stored_logits).sum(1, where=is_stored)
        matching = first.mean(errors / jnp.maximum(is_stored.sum(1), 1))
        return {
            "cross_entropy": batch.cross_entropy(batch.old_classes | batch.new_classes),
            "logit_matching": self.settings.logit_matching * matching,
            "replayed": self.settings.replayed * second.cross_entropy(),
        }
