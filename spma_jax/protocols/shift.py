"""The shift protocol: one teacher per seed on the old data, then each method on the new."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from spma_jax.config.shift import ShiftSettings
from spma_jax.data.arrays import share_per_class
from spma_jax.errors import UsageError
from spma_jax.methods.buffer import Buffer
from spma_jax.methods.own import OwnMethod
from spma_jax.protocols import kept as kept_models
from spma_jax.protocols.shift_data import load_shift_data
from spma_jax.protocols.shift_lineage import Lineage, build_teacher, check_students
from spma_jax.protocols.shift_scores import Outcome, domain_accuracies, feature_view, score_student
from spma_jax.training import hosts
from spma_jax.training.devices import Devices
from spma_jax.training.loop import Trained, Trainer
from spma_jax.training.procedure import Learner, Task, derive_rng, derive_seed
from spma_jax.training.storage import write_json

_AFTER_THE_ANCHORS = ("epochs", "learning_rate", "losses.", "anchors.batch_size")
_AFTER_THE_TEACHER = (*_AFTER_THE_ANCHORS, "anchors.")


class ShiftProtocol:
    """Creating one checks the settings and reads the data, but writes nothing."""

    def __init__(
        self, settings: ShiftSettings, devices: Devices, pretrained: Any, own: dict[str, OwnMethod]
    ) -> None:
        check_students(settings, devices, own)
        self._settings, self._pretrained, self._own = settings, pretrained, own
        self._data = data = load_shift_data(settings)
        self.digests, self.class_names = data.digests, data.class_names
        self.input_shape = data.old.train.inputs.shape[1:]
        self._labels = np.asarray(data.old.train.labels)
        self._teachers = {
            name: build_teacher(settings.of(name), self.input_shape, len(data.class_names))
            for name in settings.methods
        }
        for name in settings.methods:
            self._teacher_task(self._lineage(0, name))

    def steps(self, seed: int, methods: Sequence[str]) -> int:
        lineages = {name: self._lineage(seed, name) for name in methods}
        teachers = {self._teacher_phase(seed, name): lineages[name] for name in methods}
        tasks = [task for lineage in lineages.values() for task in self._student_tasks(lineage)]
        return sum(task.steps for task in (*map(self._teacher_task, teachers.values()), *tasks))

    def run(self, trainer: Trainer, seed: int, methods: Sequence[str]) -> Iterator[dict[str, Any]]:
        """Yields each method's entry for results.json as it finishes."""
        data, taught = self._data.seeded(seed), {}
        for name in methods:
            lineage, phase = self._lineage(seed, name), self._teacher_phase(seed, name)
            if phase not in taught:
                taught[phase] = self._teach(trainer, phase, lineage)
            (teacher, teacher_seconds), before = taught[phase]
            kept = self._with_buffer(teacher, lineage, lineage.settings.anchors.per_class)
            mark = self._settings.mark(name, _AFTER_THE_ANCHORS)
            anchors = first_anchors = lineage.anchors(trainer, f"seed{seed}/anchors{mark}", kept)
            seconds, outcomes = 0.0, [before]
            for number, task in enumerate(self._student_tasks(lineage), 1):
                phase = f"seed{seed}/{name}"
                if number > 1:
                    phase += f"-shift{number}"
                    anchors = lineage.anchors(trainer, f"{phase}-anchors", kept)
                kept, spent = lineage.adapt(trainer, phase, name, kept, anchors, task)
                seconds += spent
                outcomes.append(Outcome.of(functools.partial(lineage.outputs, kept), data))
            kept_models.save(trainer, seed, name, kept)
            path = trainer.workdir / f"logs/seed{seed}/{name}/features.json"
            view = feature_view(before, outcomes[-1], data)
            hosts.from_leader(functools.partial(write_json, path, view, indent=None))
            on_anchors = lineage.outputs(kept, first_anchors.data).features
            yield {
                "method": name,
                "metrics": score_student(before, outcomes[-1], on_anchors, first_anchors, data),
                "accuracy_matrix": [domain_accuracies(outcome, data) for outcome in outcomes],
                "seconds": {"teacher": teacher_seconds, "student": seconds},
            }

    def _teach(self, trainer: Trainer, phase: str, lineage: Lineage) -> tuple[Trained, Outcome]:
        trained = trainer.fit(phase, lineage.teacher, None, self._teacher_task(lineage))
        if phase.endswith("/teacher"):  # the config's own, which can be exported
            kept = self._with_buffer(trained.learner, lineage, self._settings.anchors.per_class)
            kept_models.save(trainer, lineage.seed, "teacher", kept)
        outputs = functools.partial(lineage.outputs, trained.learner)
        return trained, Outcome.of(outputs, self._data.seeded(lineage.seed))

    def _with_buffer(self, teacher: Learner, lineage: Lineage, per_class: int) -> Learner:
        task, rng = self._teacher_task(lineage), derive_rng(lineage.seed, "anchors")
        return teacher.replace(memory=Buffer.draw(task.train, task.rows, per_class, rng))

    def _lineage(self, seed: int, name: str) -> Lineage:
        return Lineage(self._settings.of(name), self._teachers[name], seed, self._own)

    def _teacher_phase(self, seed: int, name: str) -> str:
        return f"seed{seed}/teacher{self._settings.mark(name, _AFTER_THE_TEACHER)}"

    def _teacher_task(self, lineage: Lineage) -> Task:
        settings, train = lineage.settings, self._data.old.train
        rng = derive_rng(lineage.seed, "held out")
        held = share_per_class(self._labels, settings.teacher_holdout, rng)
        if settings.teacher_holdout and not len(held):
            raise UsageError(f"teacher_holdout={settings.teacher_holdout} holds out no image")
        return Task(
            train,
            np.setdiff1d(np.arange(len(self._labels)), held),
            settings.teacher_epochs,
            settings.batch_size,
            derive_seed(lineage.seed, "teacher"),
            held_out=train.unaugmented().take(held) if len(held) else None,
            pretrained=self._pretrained,
        )

    def _student_tasks(self, lineage: Lineage) -> list[Task]:
        domains = self._data.seeded(lineage.seed).new
        return [lineage.task(domain.train, number) for number, domain in enumerate(domains, 1)]
