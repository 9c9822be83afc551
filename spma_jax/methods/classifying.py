"""What the teacher and the students of the shift protocol have in common."""

from dataclasses import dataclass
from typing import cast

import jax
import optax

from spma_jax._maths.rows import masked_mean
from spma_jax.models.classifier import Classifier, Outputs
from spma_jax.training.procedure import Learner, Procedure


@dataclass(frozen=True)
class ClassifierProcedure(Procedure):
    """Trains all of a `Classifier` with AdamW at a constant rate."""

    model: Classifier
    learning_rate: float
    weight_decay: float

    def optimizer(self) -> optax.GradientTransformation:
        return optax.adamw(self.learning_rate, weight_decay=self.weight_decay)

    def predict(self, learner: Learner, inputs: jax.Array) -> Outputs:
        return cast(Outputs, self.model.apply(learner.variables, inputs))


def cross_entropy(logits: jax.Array, labels: jax.Array, mask: jax.Array) -> jax.Array:
    return masked_mean(optax.losses.softmax_cross_entropy_with_integer_labels(logits, labels), mask)
