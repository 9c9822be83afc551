"""Adapts an exported model to a new domain, as if that had been last in `data.new_sources`."""

from spma_jax.data.arrays import Domain
from spma_jax.errors import UsageError
from spma_jax.plan import MethodPlan
from spma_jax.shift.domains import Splits
from spma_jax.shift.student import Student
from spma_jax.training.devices import Devices
from spma_jax.training.inference import TrainedModel
from spma_jax.training.loop import Trainer
from spma_jax.training.procedure import Learner


class DomainUpdate:
    def __init__(
        self, model: TrainedModel, plan: MethodPlan, domain: Domain, source: str, devices: Devices
    ) -> None:
        if not model.stored_examples:
            raise UsageError("the model was exported without its anchors, which an update needs")
        self.class_names, self._model = model.class_names, model.learner
        self.domain = domain.matched_to(self.class_names, source, "the model")
        self._student = Student(plan, model.input_shape, len(self.class_names), devices)
        self._seed, number = plan.settings.seeds[0], int(self._model.memory.domains.max()) + 1
        task = self._student.task(Splits.of(self.domain, plan.settings).train, number, self._seed)
        self._phase = self._student.phase(f"update/{plan.name}", f"update by {plan.name}", task)
        self.steps = task.steps

    def learn(self, trainer: Trainer) -> Learner:
        anchors = self._student.anchors(trainer, "update/anchors", self._model, self._seed)
        return self._student.adapt(trainer, self._phase, self._model, anchors).learner
