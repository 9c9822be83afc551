"""The base of the baselines whose papers give later tasks an optimizer of their own."""

from typing import Annotated, Literal

from spma_jax.method import Memory, Method, MethodSettings, Phase, milestone_epochs, shared
from spma_jax.settings.fields import (
    Count,
    Fraction,
    NonNegative,
    Positive,
    Rate,
    Weight,
    rule,
    share_of,
)

_Share = Annotated[Positive, rule(lambda share: share <= 100, "at most 100")]


class OwnOptimizer(Method[Memory]):
    class Settings(MethodSettings):
        # The optimizer of the later tasks, which have no `warmup`.
        optimizer: Literal["sgd", "adam"] = "sgd"
        learning_rate: Rate = 0.05  # The learning rate of the later tasks.
        head_rate_factor: Rate = 1.0  # The head's learning rate, over the network's.
        weight_decay: Weight = 2e-4  # The weight decay of all parameters that get a gradient.
        clip_norm: NonNegative = 1.0  # The greatest length of the gradient; 0 for no limit.
        epoch_share: _Share = 0.5  # The later tasks' epochs, as a fraction of `epochs`.
        # Their batch with any rotated images, as a fraction of `batch_size`.
        batch_share: Positive = 0.5
        # The fractions of their epochs at which the learning rate falls tenfold.
        milestones: tuple[Fraction, ...] = (0.45, 0.9)

    settings: Settings
    counters_drift = True

    def later_phases(self, phase: Phase) -> list[Phase]:
        own = self.settings
        epochs = max(share_of(phase.epochs, own.epoch_share), 1)
        batch_size = max(share_of(phase.batch_size, own.batch_share), 1)
        phase = phase.with_optimizer(
            learning_rate=own.learning_rate,
            milestones=milestone_epochs(epochs, own.milestones),
            weight_decay=own.weight_decay,
            clip_norm=own.clip_norm,
            head_rate_factor=own.head_rate_factor,
            adam=own.optimizer == "adam",
            cosine_epochs=0,
        )
        return [
            phase.replace(
                epochs=epochs, batch_size=batch_size, warmup_epochs=0, softmax_over="task"
            )
        ]


class Rehearsal(OwnOptimizer[Memory]):
    """One that stores examples."""

    class Settings(OwnOptimizer.Settings):
        learning_rate = 0.1
        epoch_share = 0.35
        batch_share = 0.375
        milestones = (0.43, 0.72)
        replay_size: Count = shared("memory.size")
        replay_batch_size: Count = 32  # The exemplars in each step, beside the new ones.

    counters_drift = False  # The head needs them too.
