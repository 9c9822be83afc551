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
        optimizer: Literal["sgd", "adam"] = "sgd"  # For all tasks but the first.
        learning_rate: Rate = 0.05  # In those tasks.
        head_rate_factor: Rate = 1.0  # The head's rate, over the network's.
        weight_decay: Weight = 2e-4  # On all parameters that get a gradient.
        clip_norm: NonNegative = 1.0  # The greatest length of the gradient; 0 for no limit.
        epoch_share: _Share = 0.5  # Those tasks' epochs, as a share of `epochs`.
        batch_share: Positive = 0.5  # Their batch with any turns, as a share of `batch_size`.
        milestones: tuple[Fraction, ...] = (0.45, 0.9)  # Shares of them where the rate falls.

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
        replay_batch_size: Count = 32  # Stored examples in each step, beside the new ones.

    counters_drift = False  # The head needs them too.
