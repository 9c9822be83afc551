"""The shift protocol: one teacher for each seed on the old data, then each method on the new."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from spma_jax.data.arrays import row_digests, share_per_class
from spma_jax.data.learned import Learned
from spma_jax.experiment.plan import MethodPlan, Plan
from spma_jax.experiment.shift.domains import ShiftData, read_data
from spma_jax.experiment.shift.evaluation import (
    Outcome,
    domain_accuracies,
    feature_view,
    score_student,
)
from spma_jax.model.calibration import Calibration, as_json, joined
from spma_jax.settings.shift import ShiftSettings
from spma_jax.shift.anchors import Buffer
from spma_jax.shift.student import Student
from spma_jax.shift.teacher import Teacher
from spma_jax.storage import checkpoints
from spma_jax.storage.records import write_json
from spma_jax.system import hosts
from spma_jax.system.errors import UsageError
from spma_jax.training.devices import Devices
from spma_jax.training.inference import require_several_classes
from spma_jax.training.loop import Phase, Trained, Trainer
from spma_jax.training.procedure import Learner, Task, derive_rng, derive_seed

__all__ = ["Experiment", "model_folder", "predictor", "read_data", "training"]

_UNREAD_BY_THE_ANCHORS = ("epochs", "learning_rate", "losses.", "anchors.batch_size")
_UNREAD_BY_THE_TEACHER = (*_UNREAD_BY_THE_ANCHORS, "anchors.")


def predictor(settings: ShiftSettings, _: Any, shape: tuple[int, ...], classes: int) -> Teacher:
    """Every method predicts as the teacher does, and so needs no code of a user's for that."""
    return Teacher.of(settings, shape, classes)


def training(plan: MethodPlan, shape: tuple[int, ...], is_update: bool) -> Any:
    settings, teacher = plan.settings, Teacher.of(plan.settings, shape, 2)
    first = None if is_update else (teacher, settings.teacher_epochs, settings.teacher_holdout)
    rates = settings.learning_rate, settings.weight_decay
    schedule = settings.epochs, settings.batch_size
    return first, teacher.model, rates, schedule, settings.anchors, settings.losses


def model_folder(workdir: Path, seed: int, method: str) -> Path:
    # The method's own folder is a phase's, and Orbax allows nothing else in it.
    return workdir / "checkpoints" / f"seed{seed}" / f"{method}-kept"


class Experiment:
    """Creating one checks the plan against the devices, and writes nothing."""

    def __init__(self, plan: Plan, devices: Devices) -> None:
        self._plan, data = plan, plan.data
        self._students = {
            name: Student(method, plan.stored_shape(method), len(data.class_names), devices)
            for name, method in plan.methods.items()
        }
        for student in self._students.values():
            self._teacher_phase(student, 0, data)

    def steps(self, seed: int, methods: Sequence[str]) -> int:
        students = [self._students[name] for name in methods]
        data = self._plan.data  # Counting computes no features.
        phases = [self._teacher_phase(each, seed, data) for each in students]
        tasks = [task for student in students for task in _shifts(student, data, seed)]
        return sum(task.steps for task in (*{p.folder: p.task for p in phases}.values(), *tasks))

    def compute_features(self) -> None:
        _ = self._features

    def describe(self) -> dict[str, Any]:
        return self._plan.data.describe()

    def has_models(self, workdir: Path, seed: int, method: str) -> bool:
        """Whether a finished run can be exported. If not, `run` then rebuilds what is lost."""
        last, teacher = (model_folder(workdir, seed, name) for name in (method, "teacher"))
        earlier = range(1, len(self._plan.data.new)) if self._plan.settings.keep_tasks else ()
        others = [checkpoints.task_folder(last, n) for n in earlier]
        others += [teacher] * (
            not self._students[method].plan.folder_suffix(_UNREAD_BY_THE_TEACHER)
        )
        return bool(checkpoints.latest_intact(last)) and not any(map(checkpoints.is_lost, others))

    def run(self, trainer: Trainer, seed: int, methods: Sequence[str]) -> Iterator[dict[str, Any]]:
        """Yields each method's entry for results.json as it finishes."""
        teachers = {}
        for name in methods:
            student = self._students[name]
            data = self._data(student).seeded(seed)
            phase, plan = self._teacher_phase(student, seed, data), student.plan
            if phase.folder not in teachers:
                teachers[phase.folder] = self._train_teacher(trainer, phase, student, seed)
            (teacher, teacher_seconds), before = teachers[phase.folder]
            model = _with_buffer(teacher, phase.task, plan.settings.anchors.per_class, seed)
            folder = f"seed{seed}/anchors{plan.folder_suffix(_UNREAD_BY_THE_ANCHORS)}"
            anchors = first_anchors = student.anchors(trainer, folder, model, seed)
            seconds, outcomes = 0.0, [before]
            for number, task in enumerate(_shifts(student, data, seed), 1):
                folder, title = f"seed{seed}/{name}", f"seed {seed}, {name}"
                title += f", shift {number} of {len(data.new)}" if data.new[1:] else ""
                if number > 1:
                    folder += f"-shift{number}"
                    anchors = student.anchors(trainer, f"{folder}-anchors", model, seed)
                shift = student.phase(folder, title, task)
                model, spent = student.adapt(trainer, shift, model, anchors)
                seconds += spent
                outcomes.append(Outcome.of(functools.partial(student.teacher.outputs, model), data))
                kept = model_folder(trainer.workdir, seed, name)
                notes = _notes(plan.settings, outcomes[-1], data, number)
                if number == len(data.new):
                    _require_several_classes(outcomes[-1], data, f"seed {seed}, {name}")
                else:
                    kept = checkpoints.task_folder(kept, number)
                if number == len(data.new) or plan.settings.keep_tasks:
                    checkpoints.save(kept, 0, model, notes=notes, learned=self._learned(number))
            path = trainer.workdir / f"logs/seed{seed}/{name}/features.json"
            view = feature_view(before, outcomes[-1], data)
            hosts.from_leader(functools.partial(write_json, path, view, indent=None))
            on_anchors = student.teacher.outputs(model, first_anchors.data).features
            yield {
                "metrics": score_student(before, outcomes[-1], on_anchors, first_anchors, data),
                "accuracy_matrix": [domain_accuracies(outcome, data) for outcome in outcomes],
                "seconds": {"teacher": teacher_seconds, "student": seconds},
            }

    def _train_teacher(
        self, trainer: Trainer, phase: Phase, student: Student, seed: int
    ) -> tuple[Trained, Outcome]:
        trained = trainer.fit(phase, None)
        data = self._data(student).seeded(seed)
        outcome = Outcome.of(functools.partial(student.teacher.outputs, trained.learner), data)
        if phase.folder.endswith("/teacher"):  # the config's own, which can be exported
            per_class = self._plan.settings.anchors.per_class
            notes = _notes(self._plan.settings, outcome, data, 0)
            model = _with_buffer(trained.learner, phase.task, per_class, seed)
            folder = model_folder(trainer.workdir, seed, "teacher")
            checkpoints.save(folder, 0, model, notes=notes, learned=self._learned(0))
        return trained, outcome

    def _learned(self, shifts: int) -> Learned:
        return Learned.of(*self._examples[: shifts + 1])

    @functools.cached_property
    def _examples(self) -> list[Learned]:
        """The training examples of each domain. A synthetic shift has none of its own."""
        data = self._plan.data
        domains = [data.old] if data.is_synthetic else [data.old, *data.new]
        return [Learned(row_digests(d.train.inputs), np.asarray(d.train.labels)) for d in domains]

    def _teacher_phase(self, student: Student, seed: int, data: ShiftData) -> Phase:
        plan = student.plan
        settings, train = plan.settings, data.old.train
        labels = np.asarray(train.labels)
        held = share_per_class(labels, settings.teacher_holdout, derive_rng(seed, "held out"))
        if settings.teacher_holdout and not len(held):
            raise UsageError(f"teacher_holdout={settings.teacher_holdout} holds out no image")
        task = Task(
            train,
            np.setdiff1d(np.arange(len(labels)), held),
            settings.teacher_epochs,
            settings.batch_size,
            derive_seed(seed, "teacher"),
            held_out=train.unaugmented().take(held) if len(held) else None,
            pretrained=self._plan.starting_weights(plan),
        )
        folder = f"seed{seed}/teacher{plan.folder_suffix(_UNREAD_BY_THE_TEACHER)}"
        return Phase(folder, f"seed {seed}, teacher", student.teacher, task)

    def _data(self, student: Student) -> ShiftData:
        return self._features if student.plan.settings.stores_features else self._plan.data

    @functools.cached_property
    def _features(self) -> ShiftData:
        assert self._plan.extractor is not None
        return self._plan.data.as_features(self._plan.extractor)


def _shifts(student: Student, data: ShiftData, seed: int) -> list[Task]:
    return [student.task(domain.train, number, seed) for number, domain in enumerate(data.new, 1)]


def _require_several_classes(outcome: Outcome, data: ShiftData, title: str) -> None:
    guessed = [outputs.logits.argmax(1) for outputs in (outcome.old, *outcome.new)]
    labels = [splits.test.labels for splits in (data.old, *data.new)]
    require_several_classes(np.concatenate(guessed), np.concatenate(labels), title)


def _notes(
    settings: ShiftSettings, outcome: Outcome, data: ShiftData, shifts: int
) -> dict[str, Any]:
    """The calibration on the hold-outs of the domains so far. No real test set is used."""
    domains = zip(
        (outcome.old, *outcome.new), (data.old, *data.new), data.test_origins, strict=True
    )
    parts = [
        Calibration.of(outputs.logits, outputs.logits, splits.test.labels)
        for outputs, splits, origin in list(domains)[: shifts + 1]
        if settings.calibrate and origin == "held-out"
    ]
    return {"calibration": as_json(joined(*parts))}


def _with_buffer(teacher: Learner, task: Task, per_class: int, seed: int) -> Learner[Buffer]:
    rng = derive_rng(seed, "anchors")
    return teacher.replace(memory=Buffer.draw(task.train, task.rows, per_class, rng))
